#include "daemon/control/server.h"

#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_posix.h>

#include <chrono>
#include <utility>

#include "proto/control.grpc.pb.h"

namespace gradbus::control {

class Server::Service final : public v1::Control::Service {
 public:
  explicit Service(StatusSource status)
      : status_(std::move(status)),
        server_(grpc::ServerBuilder().RegisterService(this).BuildAndStart()) {
    if (server_ == nullptr) Throw(ErrorCode::kInternal, "cannot start the gRPC server");
  }
  ~Service() override { server_->Shutdown(std::chrono::system_clock::now()); }

  void Serve(UniqueFd connection) {
    grpc::AddInsecureChannelFromFd(server_.get(), connection.Release());
  }

  grpc::Status GetStatus(grpc::ServerContext* /*context*/, const v1::GetStatusRequest* /*request*/,
                         v1::GetStatusResponse* response) override {
    if (!status_(*response)) return {grpc::StatusCode::UNAVAILABLE, "the daemon is stopping"};
    return grpc::Status::OK;
  }

 private:
  const StatusSource status_;
  const std::unique_ptr<grpc::Server> server_;
};

Server::Server(StatusSource status) : service_(std::make_unique<Service>(std::move(status))) {}

Server::~Server() = default;

void Server::Serve(UniqueFd connection) { service_->Serve(std::move(connection)); }

}  // namespace gradbus::control
