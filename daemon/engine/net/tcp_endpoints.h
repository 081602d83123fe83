#pragma once

#include <array>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>

#include "daemon/engine/net/data_handshake.h"
#include "daemon/engine/net/endpoints.h"
#include "daemon/loop/poller.h"

namespace gradbus::engine::net {

// One group's TCP connections. Of two neighbours in the group's NodeTree, the later one connects.
// Any other node connects when it has something to send, so a pair may end up with two connections.
// Each end then sends on the first that opens, and reads both.
//
// A payload goes from the socket straight to where the listener wants it.
class TcpEndpoints final : public Endpoints {
 public:
  // The endpoints borrow these.
  struct Dependencies {
    Poller& poller;
    const auth::TlsContext* tls;  // Null without TLS.
    bool& used;                   // They set it whenever an answer is to be expected.
  };

  TcpEndpoints(Dependencies dependencies, const Transport::Options& options);

  Time Now() const override { return Clock::now(); }
  void Listen(Listener& listener) override { listener_ = &listener; }
  void Send(int node, Frame frame) override;

  const std::string& secret() const { return secret_; }
  // Takes a connection that another node has made, and whose other end has proved itself.
  void Adopt(std::unique_ptr<DataHandshake> accepted);
  // Reports the connections that could not even be begun, and returns whether there were any.
  bool ReportFailedConnects();

 private:
  // Small frames arrive with their headers, in one read of this much.
  static constexpr size_t kReadAheadBytes = 8192;

  struct Connection {
    int node = 0;
    std::unique_ptr<DataHandshake> handshake;  // It owns the stream.
    std::optional<Poller::Watch> watch;
    bool open = false;
    FrameHeader header;
    size_t header_bytes = 0;        // How much of the next header has come.
    std::span<std::byte> unfilled;  // The rest of the payload, once the header is whole.
  };
  struct Peer {
    std::list<Connection> connections;
    Connection* sender = nullptr;
    bool awaited = false;  // It is the one to connect.
    bool stopped = false;  // Nothing can be sent any more.
    std::deque<Frame> unsent;
    size_t sent_bytes = 0;  // Of the first of those.
  };

  void Connect(int node);
  Connection& AddConnection(int node, std::unique_ptr<DataHandshake> handshake);
  void OnEvent(Connection& connection);
  // Returns whether it has finished with a borrowed payload.
  static bool Flush(Peer& peer);
  void Receive(Connection& connection);
  void Deliver(Connection& connection, std::span<const std::byte> bytes);
  void NoteFilled(Connection& connection, size_t bytes);
  void Close(Connection& connection, const std::string& cause);

  const Dependencies deps_;
  const std::vector<NetAddress> addresses_;
  const std::string secret_;
  DataHandshake::Hello hello_;
  Listener* listener_ = nullptr;
  std::unordered_map<int, Peer> peers_;
  std::vector<std::pair<int, std::string>> failed_connects_;
};

}  // namespace gradbus::engine::net
