#pragma once

#include <gtest/gtest.h>
#include <poll.h>
#include <sys/eventfd.h>

#include <string>

#include "shm/endpoint.h"
#include "shm/socket.h"

namespace gradbus::test {

// A hand-made client that does what the library never would.
class RawClient {
 public:
  explicit RawClient(const std::string& path)
      : socket_(shm::ConnectSocket(path, SOCK_SEQPACKET).socket) {}

  template <class Message>
  shm::Packet Exchange(const Message& message, int fd = -1) {
    shm::Send(socket_.get(), message, fd);
    pollfd readable = {.fd = socket_.get(), .events = POLLIN, .revents = 0};
    EXPECT_EQ(poll(&readable, 1, 60'000), 1);
    shm::Packet packet;
    EXPECT_EQ(shm::Receive(socket_.get(), packet), shm::Transfer::kDone);
    return packet;
  }

  template <class Message>
  std::string ErrorFrom(const Message& message, int fd = -1) {
    shm::Packet answer = Exchange(message, fd);
    while (answer.type() == shm::MessageType::kPending) answer = Exchange(shm::Poll());
    return answer.As<shm::Reply>().error.message.str();
  }

  void Greet() {
    shm::Packet reply = Exchange(shm::Hello());
    geometry_ = reply.As<shm::HelloReply>().geometry;
    doorbell_ = std::move(reply.fd);
  }

  // Becomes rank 1 of 2 in "world".
  shm::Channel Join(const std::string& ticket) {
    const UniqueFd file = shm::Segment::CreateFile("channel", shm::Channel::Bytes(geometry_));
    shm::Join join;
    join.rank = 1;
    join.world_size = 2;
    join.secret = decltype(join.secret)::Of(ticket.substr(ticket.rfind('-') + 1, 32));
    join.group_name = decltype(join.group_name)::Of("world");
    EXPECT_EQ(ErrorFrom(join, file.get()), "");
    return {file.get(), geometry_};
  }

  void Publish(const shm::Channel& channel, uint64_t slots) const {
    channel.header().published = slots;
    eventfd_write(doorbell_.get(), 1);
  }

  // Returns once the daemon's queue has had a turn, which comes between any two messages.
  void AwaitTurn() {
    for (int i = 0; i < 2; ++i) Exchange(shm::Import());
  }

  int socket() const { return socket_.get(); }
  int doorbell() const { return doorbell_.get(); }

 private:
  UniqueFd socket_;
  UniqueFd doorbell_;
  shm::ChannelGeometry geometry_;
};

}  // namespace gradbus::test
