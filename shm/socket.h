// Sends and receives packets on a Unix socket, each with at most one file descriptor.
#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <span>

#include "base/unique_fd.h"
#include "shm/messages.h"

namespace gradbus::shm {

struct Packet {
  // Returns the packet as a `Message`. Whatever a short packet lacks reads as zero.
  template <class Message>
  Message As() const {
    static_assert(sizeof(Message) <= sizeof(bytes));
    Message message;
    std::memcpy(static_cast<void*>(&message), bytes.data(), sizeof(message));
    return message;
  }

  // Returns the message's type. Every message has the same header, so any can be used to read it.
  MessageType type() const { return As<Leave>().type; }

  std::array<std::byte, 4096> bytes{};
  UniqueFd fd;
  bool fd_dropped = false;  // A descriptor was sent, but this process has none left.
};

enum class Transfer : uint8_t { kDone, kWouldBlock, kClosed };

// Neither call blocks, whatever the socket's mode.
Transfer SendBytes(int socket, std::span<const std::byte> bytes, int fd);
Transfer Receive(int socket, Packet& packet);

template <class Message>
Transfer Send(int socket, const Message& message, int fd = -1) {
  return SendBytes(socket, std::as_bytes(std::span(&message, 1)), fd);
}

}  // namespace gradbus::shm
