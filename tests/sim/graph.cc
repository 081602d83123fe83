// Graphs after their capture, and the host functions and user objects that they hold.
#include "tests/sim/graph.h"

// NOLINTBEGIN(readability-identifier-naming): cuda.h names these.
struct CUgraphExec_st {
  std::shared_ptr<const CUgraph_st> graph;
};

struct CUuserObject_st {
  std::shared_ptr<void> object;
};
// NOLINTEND(readability-identifier-naming)

using namespace gradbus::sim;  // NOLINT(google-build-using-namespace)

// The function runs on a thread without a context, so any call of CUDA's in it fails.
CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  return Enqueue(stream, [=](CUcontext /*context*/) {
    function(argument);
    return true;
  });
}

CUresult cuUserObjectCreate(CUuserObject* object, void* pointer, CUhostFn destroy,
                            unsigned references, unsigned flags) {
  if (references != 1 || flags != CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
    return CUDA_ERROR_INVALID_VALUE;
  *object = new CUuserObject_st{{pointer, destroy}};
  return CUDA_SUCCESS;
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count,
                                 unsigned flags) {
  if (count != 1 || flags != CU_GRAPH_USER_OBJECT_MOVE) return CUDA_ERROR_INVALID_VALUE;
  graph->user_objects.push_back(object->object);
  delete object;
  return CUDA_SUCCESS;
}

// NOLINTBEGIN(google-runtime-int): cuda.h has this type.
CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph,
                                     unsigned long long /*flags*/) {
  *executable = new CUgraphExec_st{std::make_shared<CUgraph_st>(*graph)};
  return CheckContext();
}
// NOLINTEND(google-runtime-int)

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  for (const auto& node : executable->graph->nodes) SIM_TRY(node(stream));
  // The user objects live until the launch has finished.
  return Enqueue(stream, [graph = executable->graph](CUcontext /*context*/) { return true; });
}

CUresult cuGraphDestroy(CUgraph graph) {
  delete graph;
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  delete executable;
  return CUDA_SUCCESS;
}
