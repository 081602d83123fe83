#include "client/python/module/client.h"

#include <gradbus.h>

#include <array>
#include <bit>
#include <vector>

#include "client/python/module/binding.h"
#include "client/python/module/errors.h"
#include "client/python/module/handle.h"

namespace gradbus::python {
namespace {

template <class Function, class... Arguments>
gradbus_status Unlocked(Function function, Arguments... arguments) {
  return WithoutGil([&] { return function(arguments...); });
}

uintptr_t Connect(const char* socket, uint64_t timeout_ms) {
  gradbus_client_options options = GRADBUS_CLIENT_OPTIONS_INIT;
  options.socket = socket;
  options.timeout_ms = timeout_ms;
  gradbus_client* client = nullptr;
  Check(Unlocked(gradbus_connect, &options, &client));
  return reinterpret_cast<uintptr_t>(client);
}

void Disconnect(gradbus_client* client) {
  WithoutGil([&] {
    gradbus_disconnect(client);
    return true;
  });
}

bool IsConnected(gradbus_client* client) {
  return Unlocked(gradbus_client_check, client) == GRADBUS_OK;
}

bool Reconnect(gradbus_client* client) { return Unlocked(gradbus_reconnect, client) == GRADBUS_OK; }

Ref CreateTicket(gradbus_client* client) {
  std::array<char, GRADBUS_TICKET_SIZE> ticket{};
  Check(Unlocked(gradbus_ticket_create, client, ticket.data()));
  return ToPython(ticket.data());
}

Ref BeginJoin(gradbus_client* client, const char* ticket, int32_t rank, int32_t world_size,
              const char* name, const char* job_name, uint64_t timeout_ms, uint32_t weight) {
  gradbus_group_options options = GRADBUS_GROUP_OPTIONS_INIT;
  options.ticket = ticket;
  options.rank = rank;
  options.world_size = world_size;
  options.name = name;
  options.job_name = job_name;
  options.timeout_ms = timeout_ms;
  options.weight = weight;
  gradbus_group* group = nullptr;
  gradbus_fence fence = 0;
  Check(Unlocked(gradbus_join_async, client, &options, &group, &fence));
  return Tuple(reinterpret_cast<uintptr_t>(group), fence);
}

uintptr_t Allocate(gradbus_client* client, size_t bytes, bool pooled) {
  void* memory = nullptr;
  Check(Unlocked(pooled ? gradbus_alloc_pooled : gradbus_alloc, client, bytes, &memory));
  return reinterpret_cast<uintptr_t>(memory);
}

bool Free(gradbus_client* client, void* memory) {
  return Unlocked(gradbus_free, client, memory) == GRADBUS_OK;
}

void Share(gradbus_client* client, void* memory) { Check(Unlocked(gradbus_share, client, memory)); }

void Unshare(gradbus_client* client, void* memory) {
  Check(Unlocked(gradbus_unshare, client, memory));
}

bool WatchAllocator(const char* library, PyObject* addresses) {
  const Items items(addresses);
  std::vector<const void*> blocks(items.size());
  for (Py_ssize_t i = 0; i < items.size(); ++i) blocks[i] = FromPython<void*>(items[i].get());
  return Unlocked(gradbus_watch_allocator, library, blocks.data(), blocks.size()) == GRADBUS_OK;
}

void FailAtExit(const char* message) { Check(gradbus_fail_at_exit(message)); }

Ref Chunk(uint64_t count, int shard_size, int rank) {
  const gradbus_range range = gradbus_chunk(count, shard_size, rank);
  return Tuple(range.begin, range.end);
}

// Offers bytes that it does not own through the buffer protocol.
struct Memory {
  PyObject header;
  uintptr_t address;
  Py_ssize_t size;
};

int InitMemory(PyObject* self, PyObject* arguments, PyObject*) {
  auto& memory = *reinterpret_cast<Memory*>(self);
  return PyArg_ParseTuple(arguments, "kn", &memory.address, &memory.size) != 0 ? 0 : -1;
}

int ExportMemory(PyObject* self, Py_buffer* buffer, int flags) {
  const auto& memory = *reinterpret_cast<Memory*>(self);
  return PyBuffer_FillInfo(buffer, self, std::bit_cast<void*>(memory.address), memory.size, 0,
                           flags);
}

}  // namespace

void AddClient(PyObject* module) {
  static std::array functions = {
      Bind<Connect>("connect"),
      Bind<Disconnect>("disconnect"),
      Bind<IsConnected>("is_connected"),
      Bind<Reconnect>("reconnect"),
      Bind<CreateTicket>("create_ticket"),
      Bind<BeginJoin>("begin_join"),
      Bind<Allocate>("allocate"),
      Bind<Free>("free"),
      Bind<Share>("share"),
      Bind<Unshare>("unshare"),
      Bind<WatchAllocator>("watch_allocator"),
      Bind<gradbus_enable_recovery>("enable_recovery"),
      Bind<FailAtExit>("fail_at_exit"),
      Bind<IsMessage>("is_message"),
      Bind<Chunk>("chunk"),
      Bind<Check>("check"),
      PyMethodDef{},
  };
  if (PyModule_AddFunctions(module, functions.data()) != 0) throw PythonError();
  std::array slots = {Slot(Py_tp_new, PyType_GenericNew), Slot(Py_tp_init, InitMemory),
                      Slot(Py_bf_getbuffer, ExportMemory), PyType_Slot{}};
  AddClass(module, "gradbus._C.Memory", sizeof(Memory), slots.data());
}

}  // namespace gradbus::python
