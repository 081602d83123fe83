// Owns one gradbus_group, and keeps the arrays of its unfinished operations alive.
//
// It is the base of Python's GroupHandle, which decides what to do at a failure or an exit, and
// copies the arrays that are not contiguous. Any thread may call it, and may close it while others
// wait: the rank leaves when the last call has returned.
#pragma once

#include <gradbus.h>

#include <cstdint>
#include <deque>
#include <map>
#include <set>
#include <vector>

#include "client/python/module/operation.h"
#include "client/python/module/python.h"

namespace gradbus::python {

// Whether a fence is a send's or a receive's.
inline bool IsMessage(uint64_t fence) {
  const gradbus_range range = gradbus_generation_fences(fence);
  return range.end - range.begin == 1;
}

// _C.pyi describes the methods that Python calls.
class Handle {
 public:
  explicit Handle(PyObject* self) : self_(self) {}
  static Handle& Of(PyObject* self);

  void Open(gradbus_group* group);
  void Close();
  void CloseAtExit();
  uintptr_t Lend(PyObject* finish, PyObject* before_submit);
  bool closed() const { return closed_; }
  bool lent() const { return static_cast<bool>(finish_); }
  // Whether the library may still use the arrays.
  bool holds_group() const { return users_ > 0; }

  // Calls a function of gradbus.h on the group, without the GIL, and returns whether it is done.
  template <class Function, class... Arguments>
  bool CallLibrary(Function function, Arguments... arguments) {
    const Use use(*this);
    const gradbus_status status = WithoutGil([&] { return function(group_, arguments...); });
    if (status > GRADBUS_PENDING) Fail(status);
    return status == GRADBUS_OK;
  }

  Ref Assignment();
  // It keeps the GIL, since the interpreter's end would abort a background thread that waits for
  // it.
  void SetLocation(const char* location) {
    if (!closed_) gradbus_set_location(group_, location);
  }
  bool Rejoin(bool shrink, uint64_t timeout_ms, uint64_t wait_ms);

  OperationBuilder Begin(gradbus_kind kind, uint64_t timeout_ms, void* stream);
  // Submits at once, or through Python if any array must be copied or any copy is still due.
  uint64_t Submit(OperationBuilder& builder);
  uint64_t SubmitCopies(PyObject* capsule, PyObject* inputs, PyObject* outputs,
                        PyObject* write_back);

  bool Wait(uint64_t fence, uint64_t timeout_ms);
  void StreamWait(uint64_t fence, void* stream, bool lazily);
  void StreamFlush(uint64_t fence, void* stream);
  void GiveUp(uint64_t fence);
  void ReleaseArrays(uint64_t fence);
  void ReleaseFinished();

  Ref Collectives(uint64_t after);
  Ref Messages(uint64_t only);
  size_t collective_count() const { return collectives_.size(); }
  uint64_t submitted() const { return submitted_; }
  bool has_write_backs() const { return write_backs_due_ > 0; }
  bool has_graphs() const { return has_graphs_; }

 private:
  // An operation that nobody has seen succeed.
  struct Unfinished {
    uint64_t fence = 0;
    uint32_t kind = 0;
    bool on_gpu = false;
    bool awaited = false;   // Whether a stream waits for it.
    bool given_up = false;  // Whether a wait for it has timed out or was interrupted.
    std::vector<TensorViews> views;
    Ref write_back;  // Is called once it has succeeded, and again if that call has raised.

    Ref Describe() const;
  };

  // Keeps the group from being freed during a call. It raises if the handle is closed.
  class Use {
   public:
    explicit Use(Handle& handle);
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;
    ~Use() { handle_.Unref(); }

   private:
    Handle& handle_;
  };

  void Unref() noexcept;
  [[noreturn]] void Fail(gradbus_status status);
  gradbus_status Test(uint64_t fence);
  uint64_t Enqueue(Operation operation, Ref write_back);
  Unfinished* Find(uint64_t fence);
  void ReleaseCollectives();
  void ReleaseMessages(size_t most);
  void Retire(uint64_t fence);
  void Remove(uint64_t fence);

  PyObject* self_;
  gradbus_group* group_ = nullptr;
  int users_ = 0;  // The calls in progress, and one more until it is closed.
  bool closed_ = true;
  int rank_ = 0;
  int world_size_ = 1;
  uint32_t generation_ = 0;
  uint64_t submitted_ = 0;
  Ref finish_;  // These two are set while the group is lent.
  Ref before_submit_;

  std::deque<Unfinished> collectives_;  // By fence, which is the order in which they finish.
  gradbus_range succeeded_ = {};        // Fences of collectives. Those before may have failed.
  size_t write_backs_due_ = 0;          // Of the collectives.
  bool has_graphs_ = false;
  std::map<uint64_t, Unfinished> messages_;
  std::set<uint64_t> abandoned_;  // Messages that were removed although they had not succeeded.
  uint64_t last_tested_ = 0;      // Where ReleaseMessages() goes on.
};

// Adds the class Handle.
void AddHandle(PyObject* module);

}  // namespace gradbus::python
