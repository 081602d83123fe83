#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>

#include "base/version.h"
#include "daemon/engine/host/cpu_budget.h"
#include "daemon/engine/host/kernel.h"
#include "daemon/node.h"
#include "daemon/peer_flags.h"
#include "daemon/process.h"
#include "shm/endpoint.h"

namespace gradbus {
namespace {

// Memory bandwidth runs out before more threads than this help.
constexpr int kMostThreadsByDefault = 16;
constexpr uint32_t kStagingSlots = 8;
constexpr uint64_t kPage = 4096;
constexpr uint64_t kLargestChunk = uint64_t{64} << 20;
constexpr uint64_t kChunksPerExchange = 256;
constexpr uint64_t kLargestExchange = uint64_t{64} << 20;
// Long enough for a launcher to restart a job on the same daemon.
constexpr std::chrono::seconds kPrivateIdleExit{5};

struct Flags {
  std::string socket = shm::SocketFromEnvironment().value_or(shm::kSystemSocket);
  int threads = 0;
  uint64_t chunk_bytes = uint64_t{256} << 10;
  std::string nccl = "libnccl.so.2";
  bool always_nccl = false;
  double gpu_timeout_seconds = 120;
  session::Quotas quotas = session::Quotas::Defaults();
  PeerFlags peers;
  bool is_private = false;
};

void DefineQuotaFlags(CLI::App& app, session::Amounts& quotas) {
  for (const session::ResourceName& name : session::kResources) {
    CLI::Option* option =
        app.add_option(name.flag, quotas[name.resource], fmt::format("The most {}", name.noun))
            ->group("Quotas of each user")
            ->capture_default_str();
    if (std::string_view(name.flag).ends_with("bytes")) {
      option->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))->type_name("SIZE");
    }
    option->check(CLI::Range(int64_t{1}, INT64_MAX).description(""));
  }
}

void DefineFlags(CLI::App& app, Flags& flags) {
  app.option_defaults()->ignore_case();
  app.set_version_flag("--version", kVersion);
  CLI::Option* socket =
      app.add_option("--socket", flags.socket, "Where to listen; by default $GRADBUS_SOCKET")
          ->type_name("PATH")
          ->capture_default_str();
  app.add_option("--threads", flags.threads,
                 "Threads that reduce; by default the CPUs it may use, up to 16")
      ->check(CLI::Range(1, 1024));
  app.add_option("--chunk-size", flags.chunk_bytes,
                 "The unit of work and of staging; by default 256KiB")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->type_name("SIZE")
      ->check([](const std::string& text) -> std::string {
        const uint64_t bytes = std::stoull(text);
        if (bytes != 0 && bytes % kPage == 0 && bytes <= kLargestChunk) return "";
        return fmt::format("{} bytes is no multiple of 4KiB from 4KiB to 64MiB; try 256KiB", bytes);
      });
  app.add_option("--nccl", flags.nccl, "NCCL's library, for ranks on different GPUs")
      ->envname("GRADBUS_NCCL")
      ->type_name("PATH")
      ->capture_default_str();
  app.add_flag("--always-nccl", flags.always_nccl,
               "Use NCCL even for ranks that share one GPU, to test that path");
  app.add_option("--gpu-timeout", flags.gpu_timeout_seconds,
                 "How long a kernel or a call of NCCL may take")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.001, 1e6).description(""))
      ->capture_default_str();
  app.add_flag("--private", flags.is_private,
               "Serve this user alone, in the background, and exit when idle")
      ->excludes(socket);
  flags.peers.Define(app);
  DefineQuotaFlags(app, flags.quotas.per_user);
}

uint64_t DaemonAddress(const std::string& socket) {
  std::string boot_id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot_id;
  // Containers share a boot, and may have their sockets at the same path.
  struct stat network{};
  stat("/proc/self/ns/net", &network);
  const std::hash<std::string> hash;
  return (hash(boot_id + std::to_string(network.st_ino)) << 32) | (hash(socket) >> 32);
}

void Serve(const Flags& flags) {
  if (flags.is_private) {
    ForgetParent();
    shm::CheckPrivateFolder();
  }
  const UniqueFd signals = CatchStopSignals();

  const std::string socket =
      std::filesystem::absolute(flags.is_private ? shm::PrivateSocket() : flags.socket);
  shm::SocketAddress(shm::ControlSocket(socket));
  NodeOptions options;
  // While whoever started this can still hear of a bad choice.
  options.cluster = flags.peers.Read(DaemonAddress(socket));
  engine::PrepareForUcx();
  if (options.cluster.interface) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): there is no other thread.
    setenv("NCCL_SOCKET_IFNAME", ("=" + options.cluster.interface->name).c_str(), /*replace=*/0);
  }
  // If this fails, so does the lock, with a better message.
  mkdir(std::filesystem::path(socket).parent_path().c_str(), flags.is_private ? 0700 : 0755);
  const UniqueFd lock = session::LockSocketPath(socket);
  // Whoever can reach the folder may train. Only the daemon's user and group may see all jobs.
  session::Listener control(shm::ControlSocket(socket), SOCK_STREAM, 0660);
  session::Listener sessions(socket, SOCK_SEQPACKET, 0666);
  // The sockets listen by now, so whoever waits for this process to exit can connect.
  UniqueFd starter = flags.is_private ? Detach(shm::PrivateFolder() + "/gradbusd.log") : UniqueFd();

  options.threads =
      flags.threads != 0 ? flags.threads : std::min(engine::UsableCpus(), kMostThreadsByDefault);
  options.greeting = {options.cluster.daemon,
                      {kStagingSlots, static_cast<uint32_t>(flags.chunk_bytes)}};
  options.quotas = flags.quotas;
  options.cuda = {
      .nccl_library = flags.nccl,
      .always_nccl = flags.always_nccl,
      .timeout = Milliseconds(std::llround(flags.gpu_timeout_seconds * 1000)),
      .exchange_bytes = std::min(kLargestExchange, kChunksPerExchange * flags.chunk_bytes),
      .log = [](std::string_view text) { spdlog::info(text); },
  };
  if (flags.is_private) options.idle_exit = kPrivateIdleExit;

  spdlog::set_default_logger(spdlog::stderr_color_mt("gradbusd"));
  std::optional<Node> node;
  try {
    node.emplace(options, sessions, control, signals.get());
  } catch (const Error&) {
    if (starter) dup2(starter.get(), STDERR_FILENO);
    throw;
  }
  starter.Reset();
  spdlog::info("gradbusd {} is listening at {:?} (threads: {}, {}, chunks of {} bytes)", kVersion,
               socket, options.threads, engine::KernelTarget(), flags.chunk_bytes);
  try {
    node->Run();
  } catch (const Error& error) {
    spdlog::error("exiting: {}", error.what());
    // Tidying up after a failed GPU might never end.
    std::_Exit(1);
  }
}

}  // namespace
}  // namespace gradbus

int main(int argc, char** argv) try {
  CLI::App app("Reduces the gradients of every training process on this node.", "gradbusd");
  // The default quotas follow from it.
  gradbus::RaiseFileLimit();
  gradbus::UseOneHeap();
  gradbus::Flags flags;
  gradbus::DefineFlags(app, flags);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  gradbus::Serve(flags);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "gradbusd: %s\n", error.what());
  return 1;
}
