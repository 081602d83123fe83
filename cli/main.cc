#include <fcntl.h>
#include <google/protobuf/json/json.h>
#include <grpcpp/client_context.h>
#include <grpcpp/create_channel_posix.h>

#include <CLI/CLI.hpp>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/limits.h"
#include "base/version.h"
#include "cli/run.h"
#include "cli/status_text.h"
#include "cli/why_text.h"
#include "proto/control.grpc.pb.h"
#include "shm/endpoint.h"

namespace gradbus::cli {
namespace {

constexpr std::chrono::seconds kCallTimeout{10};

struct Daemon {
  std::string socket;
  UniqueFd connection;
};

// Looks where a client would, but starts nothing.
Daemon FindDaemon(const std::optional<std::string>& chosen) {
  std::string socket = chosen.value_or(shm::kSystemSocket);
  shm::Dialed dialed = shm::Dial(shm::ControlSocket(socket), SOCK_STREAM);
  if (!chosen && dialed.nobody_home()) {
    shm::CheckPrivateFolder();
    socket = shm::PrivateSocket();
    dialed = shm::Dial(shm::ControlSocket(socket), SOCK_STREAM);
    if (dialed.nobody_home()) {
      Throw(ErrorCode::kDaemonUnavailable,
            "no daemon is running at {:?} or {:?}; a training job starts one, or name yours with "
            "--socket",
            shm::kSystemSocket, socket);
    }
  }
  if (!dialed.socket) throw shm::DialError(socket, dialed.error);
  return {socket, std::move(dialed.socket)};
}

// Calls `method` of the control service.
template <class Request, class Response>
Response Ask(Daemon& daemon,
             grpc::Status (v1::Control::Stub::*method)(grpc::ClientContext*, const Request&,
                                                       Response*),
             const Request& request) {
  fcntl(daemon.connection.get(), F_SETFL, O_NONBLOCK);
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  const auto stub = v1::Control::NewStub(
      grpc::CreateCustomInsecureChannelFromFd("gradbusd", daemon.connection.Release(), arguments));
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + kCallTimeout);
  Response response;
  const grpc::Status call = (*stub.*method)(&context, request, &response);
  if (call.error_code() == grpc::StatusCode::UNIMPLEMENTED) {
    Throw(ErrorCode::kUnsupported,
          "gradbusd at {:?} is older than gradbus {}, and lacks this command; upgrade it",
          daemon.socket, kVersion);
  }
  if (!call.ok()) {
    Throw(ErrorCode::kDaemonLost,
          "gradbusd at {:?} gave no answer ({}); check whether its process is stopped",
          daemon.socket, call.error_message());
  }
  return response;
}

std::string JsonText(const google::protobuf::Message& message) {
  google::protobuf::json::PrintOptions options;
  options.add_whitespace = true;
  options.always_print_fields_with_no_presence = true;
  options.preserve_proto_field_names = true;
  options.unquote_int64_if_possible = true;
  std::string text;
  const absl::Status printed = google::protobuf::json::MessageToJsonString(message, &text, options);
  if (!printed.ok()) Throw(ErrorCode::kInternal, "cannot write JSON: {}", printed.ToString());
  return text;
}

void PrintStatus(const std::optional<std::string>& socket, bool json) {
  Daemon daemon = FindDaemon(socket);
  const auto status = Ask(daemon, &v1::Control::Stub::GetStatus, v1::GetStatusRequest());
  fmt::print("{}", json ? JsonText(status) : StatusText(status, daemon.socket));
}

void PrintWhy(const std::optional<std::string>& socket, const std::string& job, bool json) {
  Daemon daemon = FindDaemon(socket);
  v1::DiagnoseRequest request;
  request.set_job(job);
  request.set_history(json);
  const auto diagnosis = Ask(daemon, &v1::Control::Stub::Diagnose, request);
  if (!job.empty() && diagnosis.groups().empty()) {
    Throw(ErrorCode::kInvalidArgument,
          "no job has the name or number {:?}; gradbus status lists them", job);
  }
  fmt::print("{}", json ? JsonText(diagnosis) : WhyText(diagnosis));
}

}  // namespace
}  // namespace gradbus::cli

int main(int argc, char** argv) try {
  CLI::App app("Starts jobs, and shows what gradbusd is doing.", "gradbus");
  app.ignore_case()->option_defaults()->ignore_case();
  app.set_version_flag("--version", gradbus::kVersion);
  app.failure_message(CLI::FailureMessage::help);
  app.require_subcommand(1)->fallthrough();
  std::optional<std::string> socket = gradbus::shm::SocketFromEnvironment();
  app.add_option("--socket", socket,
                 "Which daemon; by default $GRADBUS_SOCKET, the system's, or your private one")
      ->type_name("PATH");
  bool json = false;
  app.add_flag("--json", json, "Print JSON");
  app.add_subcommand("status", "List jobs, groups and ranks, with their operations and bytes")
      ->footer("Takes --json and --socket PATH.")
      ->callback([&] { gradbus::cli::PrintStatus(socket, json); });
  std::string job;
  app.add_subcommand("why", "Say whom stalled groups wait for, who straggles, and what has failed")
      ->footer("Takes --json, which adds the latest operations, and --socket PATH.")
      ->callback([&] { gradbus::cli::PrintWhy(socket, job, json); })
      ->add_option("job", job, "A job's name or number; by default all");
  int ranks = 0;
  int exit_code = 0;
  CLI::App* run =
      app.add_subcommand("run", "Run a command once for each rank; stop all if one fails");
  run->fallthrough(false)->prefix_command()->usage(
      "gradbus [--socket PATH] run -n RANKS COMMAND...");
  run->add_option("-n,--ranks", ranks, "How many")
      ->required()
      ->check(CLI::Range(1, gradbus::kMaxWorldSize));
  run->callback([&] {
    std::vector<std::string> command = run->remaining();
    if (!command.empty() && command[0] == "--") command.erase(command.begin());
    if (command.empty() || command[0].starts_with('-')) throw CLI::RequiredError("A command");
    exit_code = gradbus::cli::RunRanks(ranks, command, socket);
  });
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  return exit_code;
} catch (const std::exception& error) {
  std::fprintf(stderr, "gradbus: %s\n", error.what());
  return 1;
}
