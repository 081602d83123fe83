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
  explicit Service(Sources sources)
      : sources_(std::move(sources)),
        server_(grpc::ServerBuilder().RegisterService(this).BuildAndStart()) {
    if (server_ == nullptr) Throw(ErrorCode::kInternal, "cannot start the gRPC server");
  }
  ~Service() override { server_->Shutdown(std::chrono::system_clock::now()); }

  void Serve(UniqueFd connection) {
    grpc::AddInsecureChannelFromFd(server_.get(), connection.Release());
  }

  grpc::Status GetStatus(grpc::ServerContext* /*context*/, const v1::GetStatusRequest* /*request*/,
                         v1::GetStatusResponse* response) override {
    return Outcome(sources_.status(*response));
  }

  grpc::Status Diagnose(grpc::ServerContext* /*context*/, const v1::DiagnoseRequest* request,
                        v1::DiagnoseResponse* response) override {
    return Outcome(sources_.diagnosis(*request, *response));
  }

 private:
  static grpc::Status Outcome(bool answered) {
    return answered ? grpc::Status::OK
                    : grpc::Status(grpc::StatusCode::UNAVAILABLE, "the daemon is stopping");
  }

  const Sources sources_;
  const std::unique_ptr<grpc::Server> server_;
};

Server::Server(Sources sources) : service_(std::make_unique<Service>(std::move(sources))) {}

Server::~Server() = default;

void Server::Serve(UniqueFd connection) { service_->Serve(std::move(connection)); }

}  // namespace gradbus::control
