#include "client/host_buffer.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <mutex>
#include <set>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"

namespace gradbus::client {
namespace {

// A fork copies no more than this, so that starting a data loader's workers stays cheap.
constexpr size_t kMaxBytesCopiedByFork = size_t{16} << 20;
constexpr std::string_view kInaccessibleMessage =
    "gradbus: this forked process has touched its parent's gradbus memory, of which a child gets a "
    "copy only up to 16 MiB; copy the data to ordinary memory before the fork\n";

struct MappedBuffers {
  std::mutex mutex;
  std::set<std::pair<size_t, HostBuffer*>> by_size;
  // In a forked child: the buffers of which it has no copy, and the handler that it had before.
  std::vector<std::span<std::byte>> inaccessible;
  struct sigaction earlier_handler{};
};

// Never destroyed, since clients may outlive static destructors.
MappedBuffers& TheBuffers() {
  static auto* const buffers = new MappedBuffers;
  return *buffers;
}

// Explains a fault in an inaccessible buffer. Any fault then repeats under the earlier handler.
void ExplainFault(int signal, siginfo_t* fault, void*) {
  const auto* address = static_cast<const std::byte*>(fault->si_addr);
  for (const std::span<std::byte> buffer : TheBuffers().inaccessible) {
    if (address < buffer.data() || address >= buffer.data() + buffer.size()) continue;
    [[maybe_unused]] const ssize_t written =
        write(STDERR_FILENO, kInaccessibleMessage.data(), kInaccessibleMessage.size());
  }
  sigaction(signal, &TheBuffers().earlier_handler, nullptr);
  if (fault->si_code <= 0) raise(signal);  // A process sent it, so it would not repeat.
}

void InstallFaultHandler() {
  struct sigaction handler{};
  handler.sa_sigaction = ExplainFault;
  handler.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGSEGV, &handler, &TheBuffers().earlier_handler);
}

}  // namespace

HostBuffer::HostBuffer(int file) : segment_(file) {
  [[maybe_unused]] static const int installed =
      pthread_atfork(BeforeFork, AfterForkInParent, AfterForkInChild);
  const std::scoped_lock lock(TheBuffers().mutex);
  TheBuffers().by_size.emplace(segment_.size(), this);
}

HostBuffer::~HostBuffer() {
  const std::scoped_lock lock(TheBuffers().mutex);
  TheBuffers().by_size.erase({segment_.size(), this});
}

void HostBuffer::KeepFile(UniqueFd file) {
  const std::scoped_lock lock(TheBuffers().mutex);
  file_ = std::move(file);
}

void HostBuffer::MoveToNewFile() {
  UniqueFd file = shm::Segment::CreateFile("gradbus-buffer", segment_.size());
  std::memcpy(shm::Segment(file.get()).data(), segment_.data(), segment_.size());
  if (mmap(segment_.data(), segment_.extent(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
           file.get(), 0) == MAP_FAILED) {
    ThrowSystemError(errno, "map shared memory");
  }
  if (file_) KeepFile(std::move(file));
}

// The parent makes the copies, since it may change the memory as soon as fork() returns.
void HostBuffer::BeforeFork() {
  TheBuffers().mutex.lock();
  size_t total = 0;
  for (const auto& [size, buffer] : TheBuffers().by_size) {
    total += size;
    if (total > kMaxBytesCopiedByFork) break;
    void* copy = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (copy == MAP_FAILED) break;
    buffer->fork_copy_ = std::memcpy(copy, buffer->segment_.data(), size);
  }
}

void HostBuffer::AfterForkInParent() {
  for (const auto& [size, buffer] : TheBuffers().by_size) {
    if (buffer->fork_copy_ != nullptr) munmap(std::exchange(buffer->fork_copy_, nullptr), size);
  }
  TheBuffers().mutex.unlock();
}

void HostBuffer::AfterForkInChild() {
  MappedBuffers& all = TheBuffers();
  const bool has_handler = !all.inaccessible.empty();
  for (const auto& [size, buffer] : std::exchange(all.by_size, {})) {
    std::byte* address = buffer->segment_.data();
    buffer->file_.Reset();
    if (mmap(address, buffer->segment_.extent(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED,
             -1, 0) == MAP_FAILED) {
      munmap(address, buffer->segment_.extent());
    }
    if (buffer->fork_copy_ == nullptr ||
        mremap(buffer->fork_copy_, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, address) != address) {
      all.inaccessible.emplace_back(address, size);
    }
  }
  if (!has_handler && !all.inaccessible.empty()) InstallFaultHandler();
  all.mutex.unlock();
}

}  // namespace gradbus::client
