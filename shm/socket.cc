#include "shm/socket.h"

#include <sys/socket.h>

#include <cerrno>

namespace gradbus::shm {
namespace {

// Padding leaves room for a second descriptor, so the length offered to the kernel excludes it.
struct alignas(cmsghdr) OneFdControl {
  std::array<std::byte, CMSG_SPACE(sizeof(int))> bytes{};

  void AttachTo(msghdr& header) {
    header.msg_control = bytes.data();
    header.msg_controllen = CMSG_LEN(sizeof(int));
  }
};

}  // namespace

Transfer SendBytes(int socket, std::span<const std::byte> bytes, int fd) {
  iovec data = {.iov_base = const_cast<std::byte*>(bytes.data()), .iov_len = bytes.size()};
  msghdr header{};
  header.msg_iov = &data;
  header.msg_iovlen = 1;
  OneFdControl control;
  if (fd >= 0) {
    control.AttachTo(header);
    cmsghdr* rights = CMSG_FIRSTHDR(&header);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof(fd));
    std::memcpy(CMSG_DATA(rights), &fd, sizeof(fd));
  }
  if (sendmsg(socket, &header, MSG_DONTWAIT | MSG_NOSIGNAL) >= 0) return Transfer::kDone;
  return errno == EAGAIN ? Transfer::kWouldBlock : Transfer::kClosed;
}

Transfer Receive(int socket, Packet& packet) {
  packet = {};
  iovec data = {.iov_base = packet.bytes.data(), .iov_len = packet.bytes.size()};
  msghdr header{};
  header.msg_iov = &data;
  header.msg_iovlen = 1;
  OneFdControl control;
  control.AttachTo(header);
  ssize_t size = recvmsg(socket, &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  // If the peer closed with our packet unread, the reset is reported before its last message.
  if (size < 0 && errno == ECONNRESET) {
    size = recvmsg(socket, &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  }
  if (size < 0) return errno == EAGAIN ? Transfer::kWouldBlock : Transfer::kClosed;

  const cmsghdr* rights = CMSG_FIRSTHDR(&header);
  if (rights != nullptr && rights->cmsg_level == SOL_SOCKET && rights->cmsg_type == SCM_RIGHTS) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(rights), sizeof(fd));
    packet.fd.Reset(fd);
  }
  packet.fd_dropped = !packet.fd && (header.msg_flags & MSG_CTRUNC) != 0;
  return size == 0 ? Transfer::kClosed : Transfer::kDone;
}

}  // namespace gradbus::shm
