#include "daemon/cluster/grpc_peer_network.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/ext/health_check_service_server_builder_option.h>
#include <grpcpp/passive_listener.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "daemon/auth/tls.h"
#include "daemon/cluster/tcp.h"
#include "proto/peer.grpc.pb.h"

namespace gradbus::cluster {
namespace {

// A peer that reads nothing, or floods, is cut off.
constexpr size_t kMaxMessagesInTransit = 16384;
constexpr int kMaxStreams = 4 * kMaxNodesPerGroup;
constexpr int kMaxMessageBytes = 16 << 20;
// How long a connection may stay without a stream, or without finishing its handshake.
constexpr int kIdleMilliseconds = 5000;

struct NoPlugins final : grpc::ServerBuilderOption {
  void UpdateArguments(grpc::ChannelArguments* /*arguments*/) override {}
  void UpdatePlugins(std::vector<std::unique_ptr<grpc::ServerBuilderPlugin>>* plugins) override {
    plugins->clear();
  }
};

// Counts the calls that gRPC still holds.
class CallCounter {
 public:
  void Add(int change) {
    const std::scoped_lock lock(mutex_);
    count_ += change;
    changed_.notify_all();
  }
  int count() {
    const std::scoped_lock lock(mutex_);
    return count_;
  }
  void AwaitNone() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return count_ == 0; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  int count_ = 0;
};

// The state of one streaming call, which a GrpcStream and gRPC's threads share.
class Call : public std::enable_shared_from_this<Call> {
 public:
  explicit Call(TaskQueue& loop) : loop_(loop) {}
  virtual ~Call() = default;

  virtual void Send(const peer::PeerMessage& message) = 0;
  virtual void HangUp() = 0;

  // Any thread may call it.
  void PostLoss(std::string cause) {
    loop_.Post([self = shared_from_this(), cause = std::move(cause)] {
      if (const auto on_loss = std::exchange(self->listener, {}).on_loss) on_loss(cause);
    });
  }

  PeerStream::Listener listener;  // Only the event loop touches it.
  // This is set on gRPC's thread, so that a busy loop does not take a peer for silent.
  std::atomic<Time> last_heard = Clock::now();

 protected:
  // Returns false if the loop is too far behind.
  bool Deliver(peer::PeerMessage message) {
    last_heard = Clock::now();
    if (message.body_case() == peer::PeerMessage::BODY_NOT_SET) return true;
    loop_.Post([self = shared_from_this(), message = std::move(message)] {
      --self->undelivered_;
      // The function is copied, since it may replace the listener.
      if (const auto on_message = self->listener.on_message) on_message(message);
    });
    return ++undelivered_ < static_cast<int>(kMaxMessagesInTransit);
  }

 private:
  TaskQueue& loop_;
  std::atomic<int> undelivered_ = 0;
};

// The reactions that the server's and the client's end of a call have in common. It keeps itself
// alive until gRPC is done with it.
template <class Reactor>
// NOLINTNEXTLINE(misc-multiple-inheritance): gRPC's reactor is a base class.
class CallReactor : public Call, public Reactor {
 public:
  CallReactor(TaskQueue& loop, CallCounter& calls) : Call(loop), calls_(calls) {}

  void Begin() {
    self_ = shared_from_this();
    calls_.Add(1);
    this->StartRead(&incoming_);
  }

  void Send(const peer::PeerMessage& message) override {
    const std::scoped_lock lock(mutex_);
    if (closed_) return;
    if (outgoing_.size() == kMaxMessagesInTransit) return Cancel();
    outgoing_.push_back(message);
    if (outgoing_.size() == 1) this->StartWrite(&outgoing_.front());
  }

  void HangUp() override {
    const std::scoped_lock lock(mutex_);
    if (!closed_) Cancel();
  }

  void OnWriteDone(bool ok) override {
    const std::scoped_lock lock(mutex_);
    outgoing_.pop_front();
    if (!ok) outgoing_.clear();
    if (!closed_ && !outgoing_.empty()) this->StartWrite(&outgoing_.front());
  }

  void OnReadDone(bool ok) override {
    if (ok) {
      if (!Deliver(std::exchange(incoming_, {}))) HangUp();
      return this->StartRead(&incoming_);
    }
    {
      const std::scoped_lock lock(mutex_);
      closed_ = true;
    }
    Close();
  }

 protected:
  void Release(std::string cause) {
    PostLoss(std::move(cause));
    CallCounter& calls = calls_;
    std::exchange(self_, nullptr).reset();
    calls.Add(-1);
  }

 private:
  // Makes the read fail.
  virtual void Cancel() = 0;
  // Called once, after the last read and the start of the last write.
  virtual void Close() = 0;

  CallCounter& calls_;
  std::shared_ptr<Call> self_;
  peer::PeerMessage incoming_;
  std::recursive_mutex mutex_;  // gRPC may react within a call.
  std::deque<peer::PeerMessage> outgoing_;
  bool closed_ = false;
};

constexpr const char* kHungUp = "has exited, was killed, or has hung up";

class ServerCall final
    : public CallReactor<grpc::ServerBidiReactor<peer::PeerMessage, peer::PeerMessage>> {
 public:
  ServerCall(TaskQueue& loop, CallCounter& calls, grpc::CallbackServerContext& context)
      : CallReactor(loop, calls), context_(context) {}

  void OnDone() override { Release(kHungUp); }

 private:
  void Cancel() override { context_.TryCancel(); }
  void Close() override {
    Cancel();
    Finish(grpc::Status::CANCELLED);
  }

  grpc::CallbackServerContext& context_;
};

class ClientCall final
    : public CallReactor<grpc::ClientBidiReactor<peer::PeerMessage, peer::PeerMessage>> {
 public:
  ClientCall(TaskQueue& loop, CallCounter& calls, const std::shared_ptr<grpc::Channel>& channel)
      : CallReactor(loop, calls), stub_(channel) {
    stub_.async()->Meet(&context_, this);
    // Writes come from the event loop at any time.
    AddHold();
  }

  void OnReadInitialMetadataDone(bool ok) override { answered_ = ok; }
  void OnDone(const grpc::Status& status) override {
    Release(answered_
                ? kHungUp
                : fmt::format("does not answer as a gradbusd ({:?})", status.error_message()));
  }

 private:
  void Cancel() override { context_.TryCancel(); }
  void Close() override { RemoveHold(); }

  peer::Peer::Stub stub_;
  grpc::ClientContext context_;
  bool answered_ = false;
};

class GrpcStream final : public PeerStream {
 public:
  GrpcStream(std::shared_ptr<Call> call, Milliseconds timeout)
      : PeerStream(timeout, Clock::now()), call_(std::move(call)) {}
  ~GrpcStream() override {
    call_->listener = {};
    call_->HangUp();
  }

  void Listen(Listener listener) override { call_->listener = std::move(listener); }
  void Send(const peer::PeerMessage& message) override { call_->Send(message); }

 private:
  Time last_heard() const override { return call_->last_heard; }
  void PostLoss(std::string cause) override { call_->PostLoss(std::move(cause)); }

  const std::shared_ptr<Call> call_;
};

// NOLINTNEXTLINE(misc-multiple-inheritance): gRPC's service is a base class.
class GrpcNetwork final : public PeerNetwork, private peer::Peer::CallbackService {
 public:
  GrpcNetwork(const Options& options, Poller& poller, TaskQueue& loop,
              std::function<void(UniqueFd)> on_data)
      : options_(options), poller_(poller), loop_(loop), on_data_(std::move(on_data)) {
    // Unusable TLS files should stop the daemon as it starts, and not fail some later job.
    if (options.tls) StartServer();
  }

  ~GrpcNetwork() override {
    if (server_) server_->Shutdown(std::chrono::system_clock::now());
    calls_.AwaitNone();
  }

  Time Now() const override { return Clock::now(); }

  std::unique_ptr<PeerListener> Bind(const NetAddress& address) override {
    const auto on_stream = [this](UniqueFd connection) {
      StartServer();
      if (listener_->AcceptConnectedFd(connection.get()).ok()) connection.Release();
    };
    return std::make_unique<TcpListener>(poller_, address,
                                         TcpListener::Handlers{on_stream, on_data_});
  }

  void SetAcceptHandler(AcceptHandler handler) override { on_accept_ = std::move(handler); }

  ConnectAttempt TryConnect(const NetAddress& address) override { return TryTcpConnect(address); }

  std::unique_ptr<PeerStream> OpenStream(const NetAddress& address) override {
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    // Otherwise an attempt would inherit the last one's backoff.
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
    std::shared_ptr<grpc::ChannelCredentials> credentials = grpc::InsecureChannelCredentials();
    if (const auto& tls = options_.tls) {
      credentials = grpc::SslCredentials({tls->authority, tls->key, tls->certificate});
      arguments.SetSslTargetNameOverride(auth::kCertificateName);
    }
    const std::string target = fmt::format("ipv{}:{}", address.ipv6() ? 6 : 4, address);
    const auto call = std::make_shared<ClientCall>(
        loop_, calls_, grpc::CreateCustomChannel(target, credentials, arguments));
    call->Begin();
    call->StartCall();
    return std::make_unique<GrpcStream>(call, options_.timeout);
  }

 private:
  void StartServer() {
    if (server_) return;
    std::shared_ptr<grpc::ServerCredentials> credentials = grpc::InsecureServerCredentials();
    if (const auto& tls = options_.tls) {
      grpc::SslServerCredentialsOptions ssl(
          GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
      ssl.pem_root_certs = tls->authority;
      ssl.pem_key_cert_pairs.push_back({tls->key, tls->certificate});
      credentials = grpc::SslServerCredentials(ssl);
    }
    grpc::ServerBuilder builder;
    // The control service turns health and reflection on for the whole process.
    builder.SetOption(std::make_unique<grpc::HealthCheckServiceServerBuilderOption>(nullptr));
    builder.SetOption(std::make_unique<NoPlugins>());
    builder.experimental().AddPassiveListener(credentials, listener_);
    builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, kIdleMilliseconds);
    builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, kIdleMilliseconds);
    server_ =
        builder.SetMaxReceiveMessageSize(kMaxMessageBytes).RegisterService(this).BuildAndStart();
    if (server_) return;
    Throw(ErrorCode::kInvalidArgument,
          "cannot start the peer service; check that --tls-cert, --tls-key and --tls-ca are PEM "
          "files, and that the key is the certificate's");
  }

  grpc::ServerBidiReactor<peer::PeerMessage, peer::PeerMessage>* Meet(
      grpc::CallbackServerContext* context) override {
    const auto call = std::make_shared<ServerCall>(loop_, calls_, *context);
    // It is posted first, so that the loop listens before any message comes.
    loop_.Post([this, call] { on_accept_(std::make_unique<GrpcStream>(call, options_.timeout)); });
    call->Begin();
    if (calls_.count() > kMaxStreams) call->HangUp();
    return call.get();
  }

  const Options& options_;
  Poller& poller_;
  TaskQueue& loop_;
  const std::function<void(UniqueFd)> on_data_;
  AcceptHandler on_accept_;
  CallCounter calls_;
  std::unique_ptr<grpc::experimental::PassiveListener> listener_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

std::unique_ptr<PeerNetwork> CreateGrpcPeerNetwork(const Options& options, Poller& poller,
                                                   TaskQueue& loop,
                                                   std::function<void(UniqueFd)> on_data) {
  return std::make_unique<GrpcNetwork>(options, poller, loop, std::move(on_data));
}

}  // namespace gradbus::cluster
