#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <type_traits>

namespace gradbus::client {

// A ring buffer whose entries are uninitialized until written. Clearing them all up front would be
// most of what a join costs.
template <class T>
class LazyRing {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  explicit LazyRing(size_t size)
      : size_(size), entries_(static_cast<T*>(::operator new(size * sizeof(T)))) {}

  T& operator[](uint64_t position) { return entries_.get()[position % size_]; }

 private:
  struct Free {
    void operator()(T* entries) const { ::operator delete(entries); }
  };

  size_t size_;
  std::unique_ptr<T, Free> entries_;
};

}  // namespace gradbus::client
