#include "daemon/engine/net/tcp_endpoints.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "daemon/engine/wire_format.h"
#include "plan/node_tree.h"

namespace gradbus::engine::net {
namespace {

// A connection gives others a turn once it has read this much.
constexpr size_t kBytesPerTurn = size_t{512} << 10;

}  // namespace

TcpEndpoints::TcpEndpoints(Dependencies dependencies, const Transport::Options& options)
    : deps_(dependencies), addresses_(options.addresses), secret_(options.secret) {
  const int here = options.topology->here;
  options.group_id.copy(hello_.group.data(), hello_.group.size());
  hello_.from = here;
  for (const int node : plan::NodeTree(options.topology->nodes(), here).Neighbours())
    peers_[node].awaited = node > here;
}

void TcpEndpoints::Send(int node, Frame frame) {
  deps_.used = true;
  Peer& peer = peers_[node];
  if (peer.stopped) return;
  peer.unsent.push_back(std::move(frame));
  if (peer.connections.empty() && !peer.awaited) Connect(node);
  if (peer.sender != nullptr && peer.unsent.size() == 1) Flush(peer);
}

void TcpEndpoints::Connect(int node) try {
  hello_.to = node;
  AddConnection(node,
                std::make_unique<DataHandshake>(addresses_[node], deps_.tls, hello_, secret_));
} catch (const Error& error) {
  peers_[node].stopped = true;
  failed_connects_.emplace_back(node, error.message());
}

bool TcpEndpoints::ReportFailedConnects() {
  if (failed_connects_.empty()) return false;
  for (const auto& [node, cause] : std::exchange(failed_connects_, {}))
    listener_->OnBroken(node, cause);
  return true;
}

void TcpEndpoints::Adopt(std::unique_ptr<DataHandshake> accepted) {
  const DataHandshake::Hello& hello = accepted->hello();
  if (hello.to != hello_.from || hello.from == hello.to || hello.from >= addresses_.size() ||
      peers_[static_cast<int>(hello.from)].connections.size() >= 2) {
    return;
  }
  OnEvent(AddConnection(static_cast<int>(hello.from), std::move(accepted)));
}

TcpEndpoints::Connection& TcpEndpoints::AddConnection(int node,
                                                      std::unique_ptr<DataHandshake> handshake) {
  // It is listed only once nothing can fail any more.
  std::list<Connection> added(1);
  Connection& connection = added.front();
  connection.node = node;
  connection.handshake = std::move(handshake);
  connection.watch
      .emplace(deps_.poller, connection.handshake->stream().descriptor(), /*edge_triggered=*/false,
               [this, &connection] { OnEvent(connection); })
      .AwaitWritable(true);
  peers_[node].connections.splice(peers_[node].connections.end(), added);
  return connection;
}

// NOLINTBEGIN(bugprone-unchecked-optional-access): a listed connection has its watch.

void TcpEndpoints::OnEvent(Connection& connection) try {
  deps_.used = true;
  Peer& peer = peers_[connection.node];
  connection.open = connection.open || connection.handshake->Advance();
  if (connection.open) {
    if (peer.sender == nullptr && !peer.stopped) peer.sender = &connection;
    if (peer.sender == &connection && Flush(peer)) listener_->OnSent();
    Receive(connection);
  }
  connection.watch->AwaitWritable(connection.handshake->stream().awaits_writable());
} catch (const Error& error) {
  Close(connection, error.message());
} catch (const std::bad_alloc&) {
  Close(connection, "gradbusd ran out of memory");
}

bool TcpEndpoints::Flush(Peer& peer) {
  SocketStream& stream = peer.sender->handshake->stream();
  bool returned = false;
  try {
    while (!peer.unsent.empty()) {
      const Frame& frame = peer.unsent.front();
      const auto header = std::as_bytes(std::span(&frame.header, 1));
      const size_t of_header = std::min(peer.sent_bytes, header.size());
      const size_t written = stream.Write(header.subspan(of_header),
                                          frame.payload().subspan(peer.sent_bytes - of_header));
      if (written == 0) break;
      peer.sent_bytes += written;
      if (peer.sent_bytes < header.size() + frame.payload().size()) continue;
      if (frame.pending != nullptr) --*frame.pending;
      returned |= frame.pending != nullptr;
      peer.sent_bytes = 0;
      peer.unsent.pop_front();
    }
    peer.sender->watch->AwaitWritable(stream.awaits_writable());
  } catch (const Error&) {
    // The connection closes once all that has come on it is read.
    peer.stopped = true;
    peer.sender = nullptr;
    peer.unsent.clear();
  }
  return returned;
}

// NOLINTEND(bugprone-unchecked-optional-access)

void TcpEndpoints::Receive(Connection& connection) {
  SocketStream& stream = connection.handshake->stream();
  std::array<std::byte, kReadAheadBytes> buffer;
  for (size_t total = 0;;) {
    const bool direct = connection.unfilled.size() >= buffer.size();
    const std::span<std::byte> room = direct ? connection.unfilled : buffer;
    const size_t read = stream.Read(room);
    if (read == 0) return;
    direct ? NoteFilled(connection, read) : Deliver(connection, room.first(read));
    total += read;
    if ((read < room.size() || total >= kBytesPerTurn) && !stream.has_buffered()) return;
  }
}

void TcpEndpoints::Deliver(Connection& connection, std::span<const std::byte> bytes) {
  const auto header = std::as_writable_bytes(std::span(&connection.header, 1));
  while (!bytes.empty()) {
    const bool in_header = connection.header_bytes < header.size();
    const std::span<std::byte> room =
        in_header ? header.subspan(connection.header_bytes) : connection.unfilled;
    const size_t count = std::min(bytes.size(), room.size());
    std::memcpy(room.data(), bytes.data(), count);
    bytes = bytes.subspan(count);
    if (!in_header) {
      NoteFilled(connection, count);
    } else if (connection.header_bytes += count; connection.header_bytes == header.size()) {
      // Frames on two connections at once would end up in each other's memory.
      for (const Connection& other : peers_[connection.node].connections) {
        if (!other.unfilled.empty()) ThrowBadMessage();
      }
      connection.unfilled = listener_->OnHeader(connection.node, connection.header);
      NoteFilled(connection, 0);
    }
  }
}

void TcpEndpoints::NoteFilled(Connection& connection, size_t bytes) {
  connection.unfilled = connection.unfilled.subspan(bytes);
  if (!connection.unfilled.empty()) return;
  connection.header_bytes = 0;
  listener_->OnPayload(connection.node);
}

void TcpEndpoints::Close(Connection& connection, const std::string& cause) {
  const int node = connection.node;
  Peer& peer = peers_[node];
  if (peer.sender == &connection || peer.connections.size() == 1) {
    peer.stopped = true;
    peer.sender = nullptr;
    peer.unsent.clear();
  }
  peer.connections.remove_if([&](const Connection& each) { return &each == &connection; });
  if (peer.connections.empty()) listener_->OnBroken(node, cause);
}

}  // namespace gradbus::engine::net
