// Lowers one step of an operation on host memory into this node's StepProgram. Every node derives
// its program from the same plan, so the messages need no description.
//
// A transfer runs on the NodeTree of its nodes. Each node reduces its own ranks to a partial
// result. Those are added up the tree towards a root, and the result goes down to the subtrees that
// need it. The step is cut into shares with different roots, which makes that a reduce-scatter by
// recursive halving and an all-gather by recursive doubling, with a radix of four. A node thus
// sends 2(n - 1)/n of an all-reduce, to its neighbours only.
//
// For a small operation, every node is a root of everything. That takes half the trips, and adds
// the same values in the same order.
#pragma once

#include <cstdint>

#include "daemon/engine/engine.h"
#include "daemon/engine/net/node_lists.h"
#include "daemon/engine/net/step_program.h"

namespace gradbus::engine::net {

struct StepOptions {
  uint64_t step = 0;
  uint64_t sequence = 0;  // Counts the steps in the order in which they start.
  // The number of nodes that own chunks in the steps that are in flight together.
  uint32_t busy_owners = 1;
  // Makes every node a root. Round r then ends with one message to the dependents at level r, and
  // only the round after the last level writes a rank's memory.
  bool every_node_combines = false;
};

// Whether the steps of that plan may be built with `every_node_combines`.
bool EveryNodeCanCombine(const plan::Plan& plan);

// The program borrows the ranks' memory.
void BuildStep(const Work& work, NodeLists& lists, const StepOptions& options,
               StepProgram& program);

}  // namespace gradbus::engine::net
