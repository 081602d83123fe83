// The methods of Handle that commit and restore snapshots. _C.pyi describes them.
#pragma once

#include <cstdint>

#include "client/python/module/handle.h"

namespace gradbus::python {

int64_t SnapshotAgree(Handle& handle);
void SnapshotCommit(Handle& handle, int64_t step, PyObject* buffers, PyObject* kept);
void SnapshotWait(Handle& handle);
void SnapshotWaitForCopies(Handle& handle);
uint64_t SnapshotSize(Handle& handle, PyObject* name);
void SnapshotRestore(Handle& handle, PyObject* buffers);
void SnapshotDiscard(Handle& handle);

}  // namespace gradbus::python
