#include "client/discovery.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <poll.h>
#include <spawn.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <array>
#include <cerrno>
#include <climits>
#include <cstdlib>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "base/error.h"
#include "base/version.h"
#include "client/gpu/loaded_libraries.h"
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

// Returns the gradbusd that was installed with this code, or else whichever is on PATH.
std::string DaemonProgram() {
  std::array<char, PATH_MAX> resolved{};
  if (realpath(OwnFile(), resolved.data()) != nullptr) {
    std::string program = resolved.data();
    program.replace(program.rfind('/'), std::string::npos, "/../bin/gradbusd");
    if (access(program.c_str(), X_OK) == 0) return program;
  }
  return "gradbusd";
}

pid_t Spawn(std::string program, int error_pipe) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, error_pipe, STDERR_FILENO);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  std::string flag = "--private";
  const std::array<char*, 3> arguments = {program.data(), flag.data(), nullptr};
  std::vector<char*> environment;
  for (char** entry = environ; *entry != nullptr; ++entry) environment.push_back(*entry);
  // Tells the daemon where the framework's NCCL is. A variable that the user has set comes first.
  std::string nccl = "GRADBUS_NCCL=" + LoadedNcclPath().value_or("");
  if (!nccl.ends_with('=')) environment.push_back(nccl.data());
  environment.push_back(nullptr);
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
std::string StartPrivateDaemon() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) ThrowSystemError(errno, "create a pipe");
  const UniqueFd reader(ends[0]);
  UniqueFd writer(ends[1]);
  const pid_t pid = Spawn(DaemonProgram(), writer.get());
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
    const std::string folder = shm::PrivateFolder();
    mkdir(folder.c_str(), 0700);
    shm::CheckPrivateFolder();
    folder_.Reset(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (!folder_) {
      const int error = errno;
      Throw(ErrorCode::kDaemonUnavailable,
            "cannot create {:?} for a private daemon: {}; set TMPDIR to a folder you can write",
            folder, DescribeErrno(error));
    }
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

}  // namespace

FoundDaemon FindPrivateDaemon() {
  const std::string path = shm::PrivateSocket();
  const auto try_connect = [&] {
    shm::CheckPrivateFolder();
    return shm::ConnectSocket(path, SOCK_SEQPACKET);
  };
  shm::ConnectResult connected = try_connect();
  if (connected.no_listener()) {
    const StartLock lock;
    connected = try_connect();
    if (connected.no_listener()) {
      const std::string errors = StartPrivateDaemon();
      connected = try_connect();
      if (!connected.socket) {
        Throw(ErrorCode::kDaemonUnavailable, "cannot start a private daemon at {:?}: {}", path,
              errors.empty() ? fmt::format(kSilentExit, kVersion) : errors);
      }
    }
  }
  if (!connected.socket) throw shm::ConnectError(path, connected.error);
  return {path, std::move(connected.socket), true};
}

FoundDaemon FindDaemon(const std::optional<std::string>& chosen) {
  const std::optional<std::string> only = chosen ? chosen : shm::SocketFromEnvironment();
  const std::string path = only.value_or(shm::kSystemSocket);
  shm::ConnectResult connected = shm::ConnectSocket(path, SOCK_SEQPACKET);
  if (connected.socket) return {path, std::move(connected.socket), false};
  if (only || !connected.no_listener()) throw shm::ConnectError(path, connected.error);
  return FindPrivateDaemon();
}

}  // namespace gradbus::client
