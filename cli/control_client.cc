#include "cli/control_client.h"

#include <fcntl.h>
#include <google/protobuf/json/json.h>
#include <grpcpp/client_context.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/create_channel_posix.h>
#include <grpcpp/security/credentials.h>
#include <utf8_validity.h>

#include <utility>

#include "base/user_path.h"
#include "base/version.h"
#include "cli/find_daemon.h"
#include "config/file.h"
#include "shm/endpoint.h"

namespace gradbus::cli {
namespace {

UniqueFd ConnectSocket(const std::string& socket) {
  shm::ConnectResult connected = shm::ConnectSocket(shm::ControlSocket(socket), SOCK_STREAM);
  if (!connected.socket) throw shm::ConnectError(socket, connected.error);
  fcntl(connected.socket.get(), F_SETFL, O_NONBLOCK);
  return std::move(connected.socket);
}

std::shared_ptr<grpc::Channel> Open(const CommonOptions& common, std::string& endpoint) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  if (common.address.empty()) {
    endpoint = ExpandHome(ChooseDaemon(common).socket.value_or(""));
    return grpc::CreateCustomInsecureChannelFromFd("gradbusd", ConnectSocket(endpoint).Release(),
                                                   arguments);
  }
  endpoint = common.address;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetSslTargetNameOverride("gradbusd");
  const auto& [certificate, key, authority] = config::ReadTls(common.tls);
  return grpc::CreateCustomChannel("dns:///" + common.address,
                                   grpc::SslCredentials({authority, key, certificate}), arguments);
}

}  // namespace

ControlClient::ControlClient(const CommonOptions& common, Milliseconds timeout)
    : stub_(Open(common, endpoint_)), timeout_(timeout), tcp_(!common.address.empty()) {}

void ControlClient::Trace(const v1::TraceRequest& request,
                          const std::function<bool(const v1::TraceResponse&)>& take) {
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + timeout_ +
                       Milliseconds(static_cast<int64_t>(request.seconds() * 1000)));
  const auto reader = stub_.Trace(&context, request);
  bool wanted = true;
  for (v1::TraceResponse batch; wanted && reader->Read(&batch);) wanted = take(batch);
  if (!wanted) context.TryCancel();
  const grpc::Status status = reader->Finish();
  if (wanted) Check(status);
}

void ControlClient::Check(const grpc::Status& call) const {
  switch (call.error_code()) {
    case grpc::OK:
      return;
    case grpc::INVALID_ARGUMENT:
      throw Failure(kBadInput, call.error_message());
    case grpc::PERMISSION_DENIED:
      throw Failure(kNotPermitted, call.error_message());
    case grpc::NOT_FOUND:
      throw Failure(kNoSuchJob, call.error_message());
    case grpc::RESOURCE_EXHAUSTED:
    case grpc::FAILED_PRECONDITION:
      throw Failure(kNoAnswer, call.error_message());
    case grpc::UNIMPLEMENTED:
      throw Failure(kNoAnswer, fmt::format("gradbusd at {:?} is older than gradbus {}, and lacks "
                                           "this command; upgrade it",
                                           endpoint_, kVersion));
    default:
      throw Failure(
          kNoAnswer,
          fmt::format("gradbusd at {:?} gave no answer ({}); check {}", endpoint_,
                      call.error_message(),
                      tcp_ ? "its control-address, and that each side's authority has signed the "
                             "other's certificate"
                           : "whether its process is stopped"));
  }
}

std::string Utf8(std::string text, const char* what) {
  if (utf8_range::IsStructurallyValid(text)) return text;
  throw Failure(kBadInput, fmt::format("the {} {:?} is not UTF-8; retype it", what, text));
}

std::string JsonText(const google::protobuf::Message& message, Json style) {
  google::protobuf::json::PrintOptions options;
  options.add_whitespace = style == Json::kIndented;
  options.always_print_fields_with_no_presence = true;
  options.preserve_proto_field_names = true;
  options.unquote_int64_if_possible = true;
  std::string text;
  const absl::Status printed = google::protobuf::json::MessageToJsonString(message, &text, options);
  if (!printed.ok()) Throw(ErrorCode::kInternal, "cannot write JSON: {}", printed.ToString());
  return options.add_whitespace ? text : text + "\n";
}

}  // namespace gradbus::cli
