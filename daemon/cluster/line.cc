#include "daemon/cluster/line.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/ext/health_check_service_server_builder_option.h>
#include <grpcpp/passive_listener.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>

#include "proto/peer.grpc.pb.h"

namespace gradbus::cluster {
namespace {

// Every daemon's certificate bears this name, since its address may change with every job.
constexpr const char* kCertificateName = "gradbusd";
constexpr int kBeatsPerTimeout = 10;
// A peer that reads nothing, or floods, is cut off.
constexpr size_t kMaxLettersInTransit = 16384;
constexpr int kMaxStreams = 4096;
constexpr int kLargestLetter = 16 << 20;
// For a connection that has no stream, or has not finished its handshake.
constexpr int kIdleMilliseconds = 5000;

struct NoPlugins final : grpc::ServerBuilderOption {
  void UpdateArguments(grpc::ChannelArguments* /*arguments*/) override {}
  void UpdatePlugins(std::vector<std::unique_ptr<grpc::ServerBuilderPlugin>>* plugins) override {
    plugins->clear();
  }
};

// Counts the streams that gRPC still holds.
class Census {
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

}  // namespace

// What a line and gRPC's threads share.
class Stream : public std::enable_shared_from_this<Stream> {
 public:
  explicit Stream(Mailbox& mailbox) : mailbox_(mailbox) {}
  virtual ~Stream() = default;

  virtual void Send(const peer::Letter& letter) = 0;
  virtual void HangUp() = 0;

  // Any thread may call it.
  void Lose(std::string cause) {
    mailbox_.Post([self = shared_from_this(), cause = std::move(cause)] {
      if (const auto on_loss = std::exchange(self->listener, {}).on_loss) on_loss(cause);
    });
  }

  Line::Listener listener;  // The event loop's.
  // Taken on gRPC's thread, so that a busy loop does not take a peer for silent.
  std::atomic<Time> last_heard = Clock::now();

 protected:
  // Returns false if the loop is too far behind.
  bool Deliver(peer::Letter letter) {
    last_heard = Clock::now();
    if (letter.body_case() == peer::Letter::BODY_NOT_SET) return true;
    mailbox_.Post([self = shared_from_this(), letter = std::move(letter)] {
      --self->undelivered_;
      // A copy, since the listener may replace itself.
      if (const auto on_letter = self->listener.on_letter) on_letter(letter);
    });
    return ++undelivered_ < static_cast<int>(kMaxLettersInTransit);
  }

 private:
  Mailbox& mailbox_;
  std::atomic<int> undelivered_ = 0;
};

namespace {

// What the two ends do alike. It keeps itself alive until gRPC is done with it.
template <class Reactor>
class End : public Stream, public Reactor {  // NOLINT(misc-multiple-inheritance): gRPC's way.
 public:
  End(Mailbox& mailbox, Census& census) : Stream(mailbox), census_(census) {}

  void Begin() {
    self_ = shared_from_this();
    census_.Add(1);
    this->StartRead(&incoming_);
  }

  void Send(const peer::Letter& letter) override {
    const std::scoped_lock lock(mutex_);
    if (closed_) return;
    if (outbox_.size() == kMaxLettersInTransit) return Cancel();
    outbox_.push_back(letter);
    if (outbox_.size() == 1) this->StartWrite(&outbox_.front());
  }

  void HangUp() override {
    const std::scoped_lock lock(mutex_);
    if (!closed_) Cancel();
  }

  void OnWriteDone(bool ok) override {
    const std::scoped_lock lock(mutex_);
    outbox_.pop_front();
    if (!ok) outbox_.clear();
    if (!closed_ && !outbox_.empty()) this->StartWrite(&outbox_.front());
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
  void Retire(std::string cause) {
    Lose(std::move(cause));
    Census& census = census_;
    std::exchange(self_, nullptr).reset();
    census.Add(-1);
  }

 private:
  // Makes the read fail.
  virtual void Cancel() = 0;
  // Called once, after the last read and the start of the last write.
  virtual void Close() = 0;

  Census& census_;
  std::shared_ptr<Stream> self_;
  peer::Letter incoming_;
  std::recursive_mutex mutex_;  // gRPC may react within a call.
  std::deque<peer::Letter> outbox_;
  bool closed_ = false;
};

constexpr const char* kHungUp = "has exited, was killed, or has hung up";

class HostEnd final : public End<grpc::ServerBidiReactor<peer::Letter, peer::Letter>> {
 public:
  HostEnd(Mailbox& mailbox, Census& census, grpc::CallbackServerContext& context)
      : End(mailbox, census), context_(context) {}

  void OnDone() override { Retire(kHungUp); }

 private:
  void Cancel() override { context_.TryCancel(); }
  void Close() override {
    Cancel();
    Finish(grpc::Status::CANCELLED);
  }

  grpc::CallbackServerContext& context_;
};

class GuestEnd final : public End<grpc::ClientBidiReactor<peer::Letter, peer::Letter>> {
 public:
  GuestEnd(Mailbox& mailbox, Census& census, const std::shared_ptr<grpc::Channel>& channel)
      : End(mailbox, census), stub_(channel) {
    stub_.async()->Meet(&context_, this);
    // Writes come from the event loop at any time.
    AddHold();
  }

  void OnReadInitialMetadataDone(bool ok) override { answered_ = ok; }
  void OnDone(const grpc::Status& status) override {
    Retire(answered_ ? kHungUp
                     : fmt::format("does not answer as a gradbusd ({:?})", status.error_message()));
  }

 private:
  void Cancel() override { context_.TryCancel(); }
  void Close() override { RemoveHold(); }

  peer::Peer::Stub stub_;
  grpc::ClientContext context_;
  bool answered_ = false;
};

}  // namespace

Line::Line(std::shared_ptr<Stream> stream, Milliseconds timeout)
    : stream_(std::move(stream)), timeout_(timeout) {}

Line::~Line() {
  stream_->listener = {};
  stream_->HangUp();
}

void Line::Listen(Listener listener) { stream_->listener = std::move(listener); }

void Line::Send(const peer::Letter& letter) { stream_->Send(letter); }

Time Line::Tick(Time now) {
  const Clock::duration beat = Clock::duration(timeout_) / kBeatsPerTimeout;
  // One beat early, so that the ranks have heard of it within the timeout.
  const Time silent = stream_->last_heard.load() + timeout_ - beat;
  if (now >= silent) {
    stream_->Lose(fmt::format("has been silent for {:.3} s: its link is cut, or it is stopped",
                              Seconds(timeout_ - beat)));
    return now + beat;
  }
  if (now >= last_beat_ + beat) {
    last_beat_ = now;
    Send({});
  }
  return std::min(silent, last_beat_ + beat);
}

class Exchange::Service final : public peer::Peer::CallbackService {
 public:
  Service(const Options& options, Mailbox& mailbox,
          std::function<void(std::unique_ptr<Line>)> on_call)
      : options_(options), mailbox_(mailbox), on_call_(std::move(on_call)) {}

  ~Service() override {
    if (server_) server_->Shutdown(std::chrono::system_clock::now());
    census_.AwaitNone();
  }

  void Start() {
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
        builder.SetMaxReceiveMessageSize(kLargestLetter).RegisterService(this).BuildAndStart();
    if (server_) return;
    Throw(ErrorCode::kInvalidArgument,
          "cannot start the peer service; check that --tls-cert, --tls-key and --tls-ca are PEM "
          "files, and that the key is the certificate's");
  }

  void Answer(UniqueFd connection) {
    Start();
    if (listener_->AcceptConnectedFd(connection.get()).ok()) connection.Release();
  }

  std::unique_ptr<Line> Dial(const NetAddress& address) {
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    // Otherwise an attempt would inherit the last one's backoff.
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    arguments.SetMaxReceiveMessageSize(kLargestLetter);
    std::shared_ptr<grpc::ChannelCredentials> credentials = grpc::InsecureChannelCredentials();
    if (const auto& tls = options_.tls) {
      credentials = grpc::SslCredentials({tls->authority, tls->key, tls->certificate});
      arguments.SetSslTargetNameOverride(kCertificateName);
    }
    const std::string target = fmt::format("ipv{}:{}", address.ipv6() ? 6 : 4, address);
    const auto end = std::make_shared<GuestEnd>(
        mailbox_, census_, grpc::CreateCustomChannel(target, credentials, arguments));
    end->Begin();
    end->StartCall();
    return std::make_unique<Line>(end, options_.timeout);
  }

  grpc::ServerBidiReactor<peer::Letter, peer::Letter>* Meet(
      grpc::CallbackServerContext* context) override {
    const auto end = std::make_shared<HostEnd>(mailbox_, census_, *context);
    // It is posted first, so that the loop listens before any letter comes.
    mailbox_.Post([this, end] { on_call_(std::make_unique<Line>(end, options_.timeout)); });
    end->Begin();
    if (census_.count() > kMaxStreams) end->HangUp();
    return end.get();
  }

 private:
  const Options& options_;
  Mailbox& mailbox_;
  const std::function<void(std::unique_ptr<Line>)> on_call_;
  Census census_;
  std::unique_ptr<grpc::experimental::PassiveListener> listener_;
  std::unique_ptr<grpc::Server> server_;
};

Exchange::Exchange(const Options& options, Mailbox& mailbox,
                   std::function<void(std::unique_ptr<Line>)> on_call)
    : service_(std::make_unique<Service>(options, mailbox, std::move(on_call))) {
  if (options.tls) service_->Start();
}

Exchange::~Exchange() = default;

void Exchange::Answer(UniqueFd connection) { service_->Answer(std::move(connection)); }

std::unique_ptr<Line> Exchange::Dial(const NetAddress& address) { return service_->Dial(address); }

}  // namespace gradbus::cluster
