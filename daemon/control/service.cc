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

#include "base/error.h"
#include "proto/control.grpc.pb.h"

namespace gradbus::control {
namespace {

// Each call in progress takes one thread.
constexpr int kMaxThreads = 64;
constexpr int kMaxRequestBytes = 64 << 10;

std::shared_ptr<grpc::ServerCredentials> MutualTls(const TlsFiles& tls) {
  grpc::SslServerCredentialsOptions ssl(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  ssl.pem_root_certs = tls.authority;
  ssl.pem_key_cert_pairs.push_back({tls.key, tls.certificate});
  return grpc::SslServerCredentials(ssl);
}

}  // namespace

Service::Service(std::shared_ptr<grpc::Service> handler, const TcpOptions* tcp)
    : handler_(std::move(handler)) {
  static std::once_flag once;
  std::call_once(once, [] {
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  });
  grpc::ServerBuilder builder;
  builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kMaxThreads));
  builder.SetMaxReceiveMessageSize(kMaxRequestBytes).RegisterService(handler_.get());
  if (tcp != nullptr) {
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.AddListeningPort(format_as(tcp->address), MutualTls(tcp->tls), &port_);
  }
  server_ = builder.BuildAndStart();
  if (server_) return;
  if (tcp == nullptr) Throw(ErrorCode::kInternal, "cannot start the gRPC server");
  Throw(ErrorCode::kInvalidArgument,
        "cannot serve control at {}; check that control-address is free and this node's, that "
        "control-tls-cert, -key and -ca are PEM files, and that the key is the certificate's",
        tcp->address);
}

Service::~Service() { server_->Shutdown(std::chrono::system_clock::now()); }

void Service::Serve(UniqueFd connection) {
  grpc::AddInsecureChannelFromFd(server_.get(), connection.Release());
}

void Service::SetServing(bool serving) {
  grpc::HealthCheckServiceInterface& health = *server_->GetHealthCheckService();
  health.SetServingStatus("", serving);
  health.SetServingStatus(v1::Control::service_full_name(), serving);
}

}  // namespace gradbus::control
