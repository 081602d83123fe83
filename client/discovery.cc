#include "client/discovery.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <poll.h>
#include <spawn.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstdlib>
#include <filesystem>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "base/error.h"
#include "base/user_path.h"
#include "base/version.h"
#include "shm/endpoint.h"

namespace gradbus::client {
namespace {

// A gradbusd of another protocol starts without an error, but listens at another socket.
constexpr std::string_view kSilentExit =
    "gradbusd exited without a word; check that its version is that of libgradbus, {}";

// Returns the path of the library or program that holds this code. dladdr() would give argv[0].
const char* OwnFile() {
  Dl_info symbol{};
  void* object = nullptr;
  dladdr1(reinterpret_cast<void*>(&OwnFile), &symbol, &object, RTLD_DL_LINKMAP);
  const char* library = object != nullptr ? static_cast<link_map*>(object)->l_name : "";
  return *library != '\0' ? library : "/proc/self/exe";
}

pid_t Spawn(const PrivateDaemon& daemon, int error_pipe) {
  std::string program = DaemonProgram();
  std::string flag = "--private";
  std::string socket = "--socket=" + daemon.socket;
  const std::array<char*, 4> arguments = {program.data(), flag.data(), socket.data(), nullptr};
  std::vector<std::string> variables = daemon.settings.Environment();
  std::vector<char*> environment(variables.size() + 1);
  std::ranges::transform(variables, environment.begin(),
                         [](std::string& entry) { return entry.data(); });
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, error_pipe, STDERR_FILENO);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  pid_t pid = 0;
  const int error =
      posix_spawnp(&pid, program.c_str(), &files, nullptr, arguments.data(), environment.data());
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) {
    Throw(ErrorCode::kDaemonUnavailable,
          "no daemon is running, and {:?} cannot be started: {}; put gradbusd on PATH, or start it "
          "and set GRADBUS_SOCKET",
          program, DescribeErrno(error));
  }
  return pid;
}

// Runs `gradbusd --private`, which exits once the daemon that it has forked listens. Returns what
// it wrote to standard error.
std::string StartPrivateDaemon(const PrivateDaemon& daemon) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) ThrowSystemError(errno, "create a pipe");
  const UniqueFd reader(ends[0]);
  UniqueFd writer(ends[1]);
  const pid_t pid = Spawn(daemon, writer.get());
  writer.Reset();

  std::string errors;
  std::array<char, 512> text{};
  pollfd readable = {.fd = reader.get(), .events = POLLIN, .revents = 0};
  const Time deadline = Clock::now() + shm::kDaemonTimeout;
  for (ssize_t size = 1; size > 0;) {
    if (TEMP_FAILURE_RETRY(poll(&readable, 1, PollTimeout(deadline))) <= 0) {
      kill(pid, SIGKILL);
      errors += "gradbusd did not start in time";
      break;
    }
    size = read(reader.get(), text.data(), text.size());
    errors.append(text.data(), std::max<ssize_t>(size, 0));
  }
  TEMP_FAILURE_RETRY(waitpid(pid, nullptr, 0));
  return errors.substr(0, errors.find_last_not_of('\n') + 1);
}

// Makes the ranks of a job, which all find no daemon at the same moment, take turns to start one.
class StartLock {
 public:
  StartLock() {
    shm::CreatePrivateFolder();
    folder_ =
        UniqueFd::Checked(open(shm::PrivateFolder().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC),
                          "open the folder of the private daemons");
    // flock() has no timeout, and the holder might be stopped.
    const Time deadline = Clock::now() + shm::kDaemonTimeout;
    while (flock(folder_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK &&
           Clock::now() < deadline) {
      std::this_thread::sleep_for(Milliseconds(2));
    }
  }
  // Closing would not unlock it if another thread has forked meanwhile.
  ~StartLock() { flock(folder_.get(), LOCK_UN); }

 private:
  UniqueFd folder_;
};

// Connects to `path`. If the socket has been removed under a daemon that is still running, it first
// has that daemon put it back, since starting another would split the jobs between the two.
shm::ConnectResult ConnectOrRestore(const std::string& path) {
  shm::ConnectResult connected = shm::ConnectSocket(path, SOCK_SEQPACKET);
  if (!connected.no_listener()) return connected;
  const UniqueFd request(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  const sockaddr_un address = shm::RestoreAddress(path);
  // Anyone can listen at such an address, so it does not wait for another user.
  if (connect(request.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0 ||
      shm::PeerCredentials(request.get()).uid != geteuid()) {
    return connected;
  }
  pollfd closed = {.fd = request.get(), .events = POLLIN, .revents = 0};
  const Time deadline = Clock::now() + shm::kDaemonTimeout;
  TEMP_FAILURE_RETRY(poll(&closed, 1, PollTimeout(deadline)));
  return shm::ConnectSocket(path, SOCK_SEQPACKET);
}

// Removes the small files that earlier daemons and jobs have left in the private folder.
void RemoveOldFiles() {
  namespace fs = std::filesystem;
  const auto now = fs::file_time_type::clock::now();
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(shm::PrivateFolder(), ignored)) {
    const fs::path& path = entry.path();
    const bool of_daemon = path.extension() == ".settings";
    // A ticket may outlive its daemon, and then needs the settings to start it again.
    const std::chrono::minutes age = of_daemon ? std::chrono::weeks(1) : std::chrono::minutes(1);
    if ((!of_daemon && path.extension() != ".job") || entry.last_write_time(ignored) > now - age)
      continue;
    const fs::path lock_path = of_daemon ? fs::path(path).replace_extension(".lock") : path;
    const UniqueFd lock(open(lock_path.c_str(), O_RDWR | O_CLOEXEC));
    if (lock && flock(lock.get(), LOCK_EX | LOCK_NB) != 0) continue;
    fs::remove(path, ignored);
    fs::remove(lock_path, ignored);
  }
}

// Whether another private daemon is running, and may hold a port that `daemon` has been told to
// use.
bool MayWaitForPort(const PrivateDaemon& daemon) {
  constexpr std::array kNames = {"GRADBUS_PEER_PORT", "GRADBUS_METRICS_ADDRESS",
                                 "GRADBUS_CONTROL_ADDRESS", "GRADBUS_CONFIG"};
  const auto is_set = [&](const char* name) { return daemon.settings.variables.contains(name); };
  const auto is_running = [](const std::string& socket) {
    return !shm::ConnectSocket(shm::ControlSocket(socket), SOCK_STREAM).no_listener();
  };
  return std::ranges::any_of(kNames, is_set) &&
         std::ranges::any_of(shm::PrivateSockets(), is_running);
}

}  // namespace

std::string DaemonProgram() {
  std::array<char, PATH_MAX> resolved{};
  if (realpath(OwnFile(), resolved.data()) != nullptr) {
    std::string program = resolved.data();
    program.replace(program.rfind('/'), std::string::npos, "/../bin/gradbusd");
    if (access(program.c_str(), X_OK) == 0) return program;
  }
  return "gradbusd";
}

FoundDaemon FindPrivateDaemon(std::shared_ptr<const PrivateDaemon> daemon) {
  const std::string path = daemon->socket;
  const auto try_connect = [&] {
    shm::CheckPrivateFolder();
    return ConnectOrRestore(path);
  };
  // The daemon of the previous job frees its ports when it has been idle for long enough.
  const Time deadline = Clock::now() + (2 * shm::kPrivateIdleExit);
  shm::ConnectResult connected = try_connect();
  for (bool first = true; connected.no_listener(); first = false) {
    if (!first) std::this_thread::sleep_for(Milliseconds(500));
    const StartLock lock;
    connected = try_connect();
    if (!connected.no_listener()) break;
    RemoveOldFiles();
    const bool may_retry = Clock::now() < deadline && MayWaitForPort(*daemon);
    daemon->settings.Write(shm::SettingsFile(path));
    const std::string errors = StartPrivateDaemon(*daemon);
    connected = try_connect();
    if (!connected.socket && !may_retry) {
      Throw(ErrorCode::kDaemonUnavailable, "cannot start a private daemon at {:?}: {}", path,
            errors.empty() ? fmt::format(kSilentExit, kVersion) : errors);
    }
  }
  if (!connected.socket) throw shm::ConnectError(path, connected.error);
  return {path, std::move(connected.socket), std::move(daemon)};
}

FoundDaemon FindDaemon(const std::optional<std::string>& chosen) {
  const std::optional<std::string> only = chosen ? chosen : shm::SocketFromEnvironment();
  const std::string path = ExpandHome(only.value_or(shm::kSystemSocket));
  shm::ConnectResult connected = ConnectOrRestore(path);
  if (connected.socket) return {path, std::move(connected.socket), nullptr};
  if (only || !connected.no_listener()) throw shm::ConnectError(path, connected.error);
  return FindPrivateDaemon(ChoosePrivateDaemon());
}

}  // namespace gradbus::client
