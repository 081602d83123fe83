#include "daemon/control/service.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_posix.h>

#include <chrono>
#include <mutex>

#include "proto/control.grpc.pb.h"

namespace gradbus::control {
namespace {

using grpc::Status;
using Context = grpc::ServerContext;

// Each call in progress takes one thread.
constexpr int kMaxThreads = 64;
constexpr int kMaxRequestBytes = 64 << 10;

template <class Body>
Status Answer(Body body) try {
  body();
  return Status::OK;
} catch (const Refusal& refusal) {
  return {static_cast<grpc::StatusCode>(refusal.kind()), refusal.what()};
} catch (const std::exception& error) {
  return {grpc::INTERNAL, error.what()};
}

std::shared_ptr<grpc::ServerCredentials> MutualTls(const TlsFiles& tls) {
  grpc::SslServerCredentialsOptions ssl(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  ssl.pem_root_certs = tls.authority;
  ssl.pem_key_cert_pairs.push_back({tls.key, tls.certificate});
  return grpc::SslServerCredentials(ssl);
}

}  // namespace

class Service::Calls final : public v1::Control::Service {
 public:
  Calls(Handler& handler, const Caller& caller, const TcpOptions* tcp)
      : handler_(handler), caller_(caller) {
    static std::once_flag once;
    std::call_once(once, [] {
      grpc::EnableDefaultHealthCheckService(true);
      grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    });
    grpc::ServerBuilder builder;
    builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kMaxThreads));
    builder.SetMaxReceiveMessageSize(kMaxRequestBytes).RegisterService(this);
    if (tcp != nullptr) {
      builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
      builder.AddListeningPort(format_as(tcp->address), MutualTls(tcp->tls), &port);
    }
    server = builder.BuildAndStart();
    if (server) return;
    if (tcp == nullptr) Throw(ErrorCode::kInternal, "cannot start the gRPC server");
    Throw(ErrorCode::kInvalidArgument,
          "cannot serve control at {}; check that control-address is free and this node's, that "
          "control-tls-cert, -key and -ca are PEM files, and that the key is the certificate's",
          tcp->address);
  }
  ~Calls() override { server->Shutdown(std::chrono::system_clock::now()); }

  Status GetStatus(Context* /*context*/, const v1::GetStatusRequest* /*request*/,
                   v1::GetStatusResponse* response) override {
    return Answer([&] { handler_.GetStatus(caller_, *response); });
  }

  Status Diagnose(Context* /*context*/, const v1::DiagnoseRequest* request,
                  v1::DiagnoseResponse* response) override {
    return Answer([&] { handler_.Diagnose(caller_, *request, *response); });
  }

  Status Abort(Context* /*context*/, const v1::AbortRequest* request,
               v1::AbortResponse* response) override {
    return Answer([&] { handler_.Abort(caller_, *request, *response); });
  }

  Status Trace(Context* /*context*/, const v1::TraceRequest* request,
               grpc::ServerWriter<v1::TraceResponse>* writer) override {
    const auto send = [writer](const v1::TraceResponse& batch) { return writer->Write(batch); };
    return Answer([&] { handler_.Trace(caller_, *request, send); });
  }

  Status Examine(Context* /*context*/, const v1::ExamineRequest* /*request*/,
                 v1::ExamineResponse* response) override {
    return Answer([&] { handler_.Examine(*response); });
  }

  Status GetConfig(Context* /*context*/, const v1::GetConfigRequest* /*request*/,
                   v1::GetConfigResponse* response) override {
    return Answer([&] { handler_.GetConfig(*response); });
  }

  Status Drain(Context* /*context*/, const v1::DrainRequest* request,
               v1::DrainResponse* response) override {
    return Administer([&] { handler_.Drain(caller_, *request, *response); });
  }

  Status SetConfig(Context* /*context*/, const v1::SetConfigRequest* request,
                   v1::ConfigChange* response) override {
    return Administer([&] { handler_.SetConfig(*request, *response); });
  }

  Status ReloadConfig(Context* /*context*/, const v1::ReloadConfigRequest* /*request*/,
                      v1::ConfigChange* response) override {
    return Administer([&] { handler_.ReloadConfig(*response); });
  }

  int port = 0;
  std::unique_ptr<grpc::Server> server;

 private:
  template <class Body>
  Status Administer(Body body) const {
    if (caller_.administrator) return Answer(body);
    return {grpc::PERMISSION_DENIED,
            caller_.title() +
                " does not administer this daemon; ask root, the daemon's user, or a member of its "
                "admin-group"};
  }

  Handler& handler_;
  const Caller caller_;
};

Service::Service(Handler& handler, const Caller& caller, const TcpOptions* tcp)
    : calls_(std::make_unique<Calls>(handler, caller, tcp)) {}

Service::~Service() = default;

uint16_t Service::port() const { return calls_->port; }

void Service::Serve(UniqueFd connection) {
  grpc::AddInsecureChannelFromFd(calls_->server.get(), connection.Release());
}

void Service::SetServing(bool serving) {
  grpc::HealthCheckServiceInterface& health = *calls_->server->GetHealthCheckService();
  health.SetServingStatus("", serving);
  health.SetServingStatus(v1::Control::service_full_name(), serving);
}

}  // namespace gradbus::control
