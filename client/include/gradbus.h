/* gradbus: hand gradients to the node's daemon and keep computing.
 *
 * Every struct that you pass starts with its size and grows only at the end. Begin with its _INIT
 * macro, then set the fields you need. Any thread may make any call, except that nothing may run
 * beside gradbus_finish or gradbus_leave on its group, or gradbus_disconnect on its client. Handles
 * do not cross fork().
 *
 * SPDX-License-Identifier: Apache-2.0
 */
#ifndef GRADBUS_H_
#define GRADBUS_H_

#include <stddef.h>
#include <stdint.h>

/* NOLINTBEGIN(modernize-*): this is C. */
#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* ---- Errors ---- */

typedef enum gradbus_status {
  GRADBUS_OK = 0,
  GRADBUS_PENDING = 1,            /* No error: the operation has not finished yet. */
  GRADBUS_INVALID_ARGUMENT = 2,   /* The call was refused and had no effect. */
  GRADBUS_OUT_OF_RANGE = 3,       /* A rank's tensor runs past the end of its allocation. */
  GRADBUS_MISMATCH = 4,           /* Ranks disagree. No buffer was written. */
  GRADBUS_RANK_LOST = 5,          /* A rank died, exited or left. */
  GRADBUS_DEADLINE_EXCEEDED = 6,  /* A rank did not arrive in time. */
  GRADBUS_DAEMON_UNAVAILABLE = 7, /* No daemon could be reached. */
  GRADBUS_DAEMON_LOST = 8,        /* The daemon exited or froze. See gradbus_rejoin. */
  GRADBUS_ABORTED = 9,            /* A rank called gradbus_abort. */
  GRADBUS_RESOURCE_EXHAUSTED = 10,
  GRADBUS_UNSUPPORTED = 11,
  GRADBUS_INTERNAL = 12,
  GRADBUS_GPU_FAILED = 13 /* CUDA or NCCL reported an error. */
} gradbus_status;

/* Returns the message of this thread's last error. It lives until the thread's next error. */
const char* gradbus_last_error(void);

/* An error or a result lists at most this many ranks: the lowest ones. */
#define GRADBUS_MAX_LISTED_RANKS 16

/* Lists the ranks at fault in this thread's last error, and returns how many it listed. */
size_t gradbus_last_error_ranks(int ranks[GRADBUS_MAX_LISTED_RANKS]);

/* What a failure may have left partly written. */
typedef enum gradbus_touched {
  GRADBUS_TOUCHED_OUTPUTS = 1,      /* Of the operation that the error is about. */
  GRADBUS_TOUCHED_ACCUMULATORS = 2, /* Likewise. */
  GRADBUS_TOUCHED_EARLIER = 4       /* Only those of an earlier operation that failed too. */
} gradbus_touched;

/* Returns the gradbus_touched flags of this thread's last error. With 0, every failed operation up
 * to that one has left this rank's buffers exactly as they were. */
uint32_t gradbus_last_error_touched(void);

/* Returns the library's version, such as "0.1.0". */
const char* gradbus_version(void);

/* ---- Clients ---- */

/* A session with the daemon. One is enough for a process. */
typedef struct gradbus_client gradbus_client;

typedef struct gradbus_client_options {
  size_t size;
  /* The daemon's socket. NULL means $GRADBUS_SOCKET or, without that, the system's daemon or,
   * without that, a private one, which is started if need be. */
  const char* socket;
  /* How long a daemon may stay silent before it counts as frozen. 0 means 30 seconds. A call that
   * asks the daemon, such as one that allocates or joins, can block for this long. A group with a
   * shorter timeout uses that instead, but at least 2 seconds. */
  uint64_t timeout_ms;
} gradbus_client_options;
#define GRADBUS_CLIENT_OPTIONS_INIT {sizeof(gradbus_client_options), NULL, 0}

/* Opens a session with a daemon. Whatever the timeout, it waits up to 30 seconds for a private
 * daemon to start, and as long for a daemon to accept the connection. `options` may be NULL. */
gradbus_status gradbus_connect(const gradbus_client_options* options, gradbus_client** client);

/* Returns GRADBUS_OK unless the daemon is known to be lost. */
gradbus_status gradbus_client_check(gradbus_client* client);

/* Connects to the restarted daemon if the current one is lost, and shares the client's memory with
 * it. Joining and rejoining do this themselves. */
gradbus_status gradbus_reconnect(gradbus_client* client);

/* Leaves the client's groups as gradbus_leave does, and frees its memory. NULL is allowed. */
void gradbus_disconnect(gradbus_client* client);

/* ---- Memory ---- */

/* Allocates zeroed, page-aligned memory that the daemon reduces with no copy. Operations take any
 * other memory too, at the price of copies. The submitting and the waiting thread make those of
 * small operations, and a waiting thread may also reduce a part of a large one.
 *
 * A forked child gets its own copy of the process's smallest allocations, up to 16 MiB in all. If
 * it touches another, it prints the cause and gets SIGSEGV. */
gradbus_status gradbus_alloc(gradbus_client* client, size_t bytes, void** memory);

/* Like gradbus_alloc, for buffers that are allocated and freed in every training step. The memory
 * is not zeroed: gradbus_free keeps it for a later call, so wait for its operations first. */
gradbus_status gradbus_alloc_pooled(gradbus_client* client, size_t bytes, void** memory);

/* Frees memory from either call. Memory from gradbus_alloc may be freed even while operations on it
 * are in flight. NULL is allowed. */
gradbus_status gradbus_free(gradbus_client* client, void* memory);

/* Lets the daemon reduce the cudaMalloc allocation that `memory` points into where it lies. In
 * return, call gradbus_unshare before you free it: CUDA leaves it undefined to free memory that
 * another process has open. Without this call such memory is staged. Other GPU memory needs no such
 * call. Both calls hold for all the clients of the process. */
gradbus_status gradbus_share(gradbus_client* client, const void* memory);

/* Undoes gradbus_share for the GPU allocation that `memory` points into, or for all of them if it
 * is NULL, and waits until the daemon has unmapped it. Wait for the memory's operations first.
 * Virtual memory that is unmapped without this call takes up room until gradbus notices, a moment
 * later. */
gradbus_status gradbus_unshare(gradbus_client* client, const void* memory);

/* For a framework's adapter: does the work of the two calls above for a caching allocator. It
 * redirects the calls of cudaMalloc, cudaFree and cuMemUnmap that the loaded shared library
 * `library` makes, for the rest of the process's life. `allocations` lists the `count` blocks that
 * the library has from cudaMalloc so far. A process can watch one library. */
gradbus_status gradbus_watch_allocator(const char* library, const void* const* allocations,
                                       size_t count);

/* ---- Groups ---- */

#define GRADBUS_TICKET_SIZE 256

/* Makes the secret text that admits ranks to one job's groups. One rank makes it, and the job
 * passes it round by its own means. */
gradbus_status gradbus_ticket_create(gradbus_client* client, char ticket[GRADBUS_TICKET_SIZE]);

/* One rank's membership of a group. */
typedef struct gradbus_group gradbus_group;

/* Stands for the completion of one operation of one group. It needs no freeing. */
typedef uint64_t gradbus_fence;

typedef struct gradbus_group_options {
  size_t size;
  const char* ticket; /* NULL means $GRADBUS_TICKET or, without that, the launcher's job. */
  /* A world size of 0 takes both from the launcher: gradbus run, torchrun, msrun, Open MPI's mpirun
   * or Slurm's srun. Without one, the process is the only rank. */
  int32_t rank;
  int32_t world_size;
  const char* name;     /* Tells the groups of one job apart. NULL means "world". */
  const char* job_name; /* Only a label, for status and logs. NULL means the program's name. */
  /* How long the join, and each operation, waits for the other ranks. 0 means 30 minutes. An
   * operation's deadline runs from when it reaches the head of the first rank's queue. It bounds
   * the wait for ranks and their staged data, not the time that reducing takes. */
  uint64_t timeout_ms;
  /* The job's share of the daemon beside the user's other jobs, from 1 to 10000. The first rank to
   * join sets it. 0 means $GRADBUS_WEIGHT or, without that, 100. */
  uint32_t weight;
} gradbus_group_options;
#define GRADBUS_GROUP_OPTIONS_INIT {sizeof(gradbus_group_options), NULL, 0, 0, NULL, NULL, 0, 0}

/* Joins a group, and returns once all ranks have joined. `options` may be NULL. */
gradbus_status gradbus_join(gradbus_client* client, const gradbus_group_options* options,
                            gradbus_group** group);

/* Joins a group and returns at once, with a fence that is done when all ranks have joined. The
 * group takes operations right away. Leave it even if the fence fails. */
gradbus_status gradbus_join_async(gradbus_client* client, const gradbus_group_options* options,
                                  gradbus_group** group, gradbus_fence* fence);

/* These return this rank and the number of ranks, or -1 for NULL. */
int gradbus_rank(const gradbus_group* group);
int gradbus_world_size(const gradbus_group* group);
/* Returns the generation, which is the same on every rank. It begins at 1, and grows when the group
 * re-forms. It is 0 until the join is done, and for NULL. */
uint32_t gradbus_generation(const gradbus_group* group);

/* Sets `replacement` to whether this process has joined in a lost rank's place, while the others
 * rejoined. It is 0 once this process has rejoined the group itself. */
gradbus_status gradbus_is_replacement(gradbus_group* group, int* replacement);

/* Says where the program is, such as "train.c:40 in load". `gradbus why` shows that if the others
 * wait for this rank, until it submits its next collective. It never waits for the daemon. */
gradbus_status gradbus_set_location(gradbus_group* group, const char* location);

/* Changes this rank's timeout for the group, to a longer or a shorter one. It holds for operations
 * that are submitted later, for messages that nobody has waited for yet, and for rejoins. 0 means
 * 30 minutes. */
gradbus_status gradbus_set_timeout(gradbus_group* group, uint64_t timeout_ms);

typedef enum gradbus_rejoin_flag {
  /* Goes on without the ranks that died, left or missed the deadline. The others keep their order,
   * and are numbered from 0. */
  GRADBUS_SHRINK = 1
} gradbus_rejoin_flag;

typedef struct gradbus_rejoin_options {
  size_t size;
  uint32_t flags; /* gradbus_rejoin_flag values, or-ed. Ranks must agree on them. */
  /* How long to wait for a daemon, and for the other ranks. 0 means the group's timeout. */
  uint64_t timeout_ms;
} gradbus_rejoin_options;
#define GRADBUS_REJOIN_OPTIONS_INIT {sizeof(gradbus_rejoin_options), 0, 0}

/* Re-forms the group under a new generation, after any failure, the daemon's included. Every
 * survivor calls it. Unless the group shrinks, a new process takes each lost rank's place with
 * gradbus_join. A group that has not failed fails first. If a rank dies during the rejoin, the
 * others wait for its replacement or, when shrinking, go on without it. A rank that merely does not
 * come causes GRADBUS_DEADLINE_EXCEEDED, unless the group shrinks and a majority has come.
 *
 * Once it returns GRADBUS_OK the handle takes operations again, and nothing of an earlier
 * generation writes any more. You can still ask whether an operation of the previous 64 generations
 * succeeded, but not for its statistics. Older fences are refused with GRADBUS_INVALID_ARGUMENT.
 *
 * After `wait_ms` it returns GRADBUS_PENDING; call it again to go on with the same attempt. After
 * an error, a call makes a new attempt. `options` may be NULL. */
gradbus_status gradbus_rejoin(gradbus_group* group, const gradbus_rejoin_options* options,
                              uint64_t wait_ms);

/* Returns the error that the group's next operation would report, or GRADBUS_OK. `closing`, which
 * may be NULL, is set to whether the cause is only that a rank has left between two operations. */
gradbus_status gradbus_group_check(gradbus_group* group, int* closing);

/* Ends every rank's present and future waits with an error that quotes `reason`. During a rejoin,
 * it ends that attempt on every rank. */
gradbus_status gradbus_abort(gradbus_group* group, const char* reason);

/* Aborts the group to pass on a loss in another of this process's groups, so that its ranks come to
 * rejoin. They get `status`, which is GRADBUS_RANK_LOST, GRADBUS_DEADLINE_EXCEEDED,
 * GRADBUS_DAEMON_LOST or GRADBUS_GPU_FAILED, with no ranks at fault. */
gradbus_status gradbus_abort_with(gradbus_group* group, gradbus_status status, const char* reason);

/* Leaves the group and frees the handle. Unfinished operations fail on the other ranks, and nothing
 * touches this rank's buffers any more. It first gives operations that a stream waits for five
 * seconds to finish. NULL is allowed. See also GRADBUS_EXIT_UNREPORTED_FAILURE. */
void gradbus_leave(gradbus_group* group);

/* Waits up to `timeout_ms` for the group's operations, but only five seconds for a send to match a
 * receive. It then leaves the group and frees the handle, whatever it returns. It returns the error
 * of a failed operation, unless a call has reported the group's failure before, or GRADBUS_PENDING
 * if it has given up unfinished ones. */
gradbus_status gradbus_finish(gradbus_group* group, uint64_t timeout_ms);

/* The exit code that replaces 0 if an operation has failed and no call has reported its group's
 * failure, or if the process exits with an unfinished operation in a group that it has not left.
 * After gradbus_abort or gradbus_rejoin, the failure counts as reported. The cause is printed. */
#define GRADBUS_EXIT_UNREPORTED_FAILURE 70

/* For a language binding, which cannot see the exit code: if the process exits with code 0, it
 * first waits for the group's operations, and any failure of one counts as unreported. Their
 * buffers must lie on the host, and stay valid through all exit handlers. */
gradbus_status gradbus_finish_at_exit(gradbus_group* group);

/* For a language binding that has received a failure but could not pass it to the program: makes it
 * count as unreported. `message` is printed at exit. */
gradbus_status gradbus_fail_at_exit(const char* message);

/* ---- Operations ---- */

typedef enum gradbus_dtype {
  GRADBUS_SAME_TYPE = 0, /* As a reduce or output type: the input's. */
  GRADBUS_FLOAT32 = 1,
  GRADBUS_BFLOAT16 = 2,
  GRADBUS_FLOAT16 = 3,
  GRADBUS_FLOAT64 = 4,
  GRADBUS_INT8 = 5,
  GRADBUS_UINT8 = 6,
  GRADBUS_INT16 = 7,
  GRADBUS_UINT16 = 8,
  GRADBUS_INT32 = 9,
  GRADBUS_UINT32 = 10,
  GRADBUS_INT64 = 11,
  GRADBUS_UINT64 = 12,
  /* These two are reduced in float32 and rounded once. They cast to no other type. */
  GRADBUS_FLOAT8_E4M3FN = 13,
  GRADBUS_FLOAT8_E5M2 = 14
} gradbus_dtype;

typedef enum gradbus_kind {
  GRADBUS_ALL_REDUCE = 1,     /* Whole tensor in, whole tensor out. */
  GRADBUS_REDUCE_SCATTER = 2, /* Whole tensor in, own chunk out. */
  GRADBUS_ALL_GATHER = 3,     /* Own chunk in, whole tensor out. */
  GRADBUS_BROADCAST = 4,      /* Whole tensor in on the root, whole tensor out. */
  GRADBUS_BARRIER = 5,
  /* Whole gradient in, own chunk of the sum over all ranks out, for any shard size. */
  GRADBUS_REDUCE_GRADIENT = 6,
  /* Whole tensor in on its source, own chunk out. A list of them makes a gather or an all-to-all.
   * On GPUs every rank needs an element in it, if only one that it copies to itself. */
  GRADBUS_SCATTER = 7,
  /* A message is one tensor that goes from the input of a send to the output of a receive. Only
   * those two ranks take part, and they must agree on the count, the type and the kind of memory.
   * A send matches the receiver's earliest open receive that has its tag, and names its sender or
   * GRADBUS_ANY_SOURCE. It finishes only once it is matched.
   *
   * Messages wait neither for collectives nor for unmatched messages, and a rank may have 16,384
   * open in a group. A message's deadline runs from the first gradbus_wait or gradbus_stream_wait
   * for it. A mismatch or a missed deadline fails the group. When a rank has left, the others can
   * still exchange messages. */
  GRADBUS_SEND = 8,
  GRADBUS_RECV = 9
} gradbus_kind;

/* As the peer of a receive: whichever rank sends first. gradbus_get_result says which did. */
#define GRADBUS_ANY_SOURCE (-1)

typedef enum gradbus_gradient_flag {
  /* Adds the gradient to its accumulator, and reduces that. Only the caller ever zeroes it. */
  GRADBUS_ACCUMULATE = 1,
  GRADBUS_NO_SYNC = 2 /* Only accumulates. The output is ignored. */
} gradbus_gradient_flag;

typedef enum gradbus_reduction {
  GRADBUS_SUM = 0,
  GRADBUS_AVERAGE = 1,
  GRADBUS_MIN = 2,
  GRADBUS_MAX = 3,
  GRADBUS_PRODUCT = 4,
  GRADBUS_AND = 5, /* These three are bitwise, and take integers. */
  GRADBUS_OR = 6,
  GRADBUS_XOR = 7
} gradbus_reduction;

/* One tensor of an operation, contiguous and at any alignment. All of an operation's memory lies on
 * the host, on every rank, or on the ranks' GPUs. A side that has no elements on this rank is
 * ignored. To work in place, let each element's input and output share one address; any
 * other overlap with an output is refused. */
typedef struct gradbus_tensor {
  size_t size;
  const void* input;
  void* output;
  uint64_t count; /* Elements of the whole tensor. */
  /* For the kinds with chunks: rank first_rank + i owns the i-th run of `chunk` elements, or as
   * many as are left. 0 means the smallest chunk that covers the tensor. */
  uint64_t chunk;
  int32_t first_rank;
  /* With GRADBUS_ACCUMULATE, in the reduce type: at level 1 a whole tensor, else own chunk. */
  void* accumulator;
  /* For gradients and all-gather: the chunks repeat every so many ranks, and each such shard group
   * gathers its own. It divides the world size. 1 replicates; 0 means the world size. */
  int32_t shard_size;
  int32_t source; /* The rank that hands in a tensor of a scatter. Other kinds ignore it. */
} gradbus_tensor;
#define GRADBUS_TENSOR_INIT {sizeof(gradbus_tensor), NULL, NULL, 0, 0, 0, NULL, 0, 0}

/* The numbers from `begin` up to, but not including, `end`. This struct never grows. */
typedef struct gradbus_range {
  uint64_t begin;
  uint64_t end;
} gradbus_range;

/* Returns which of `count` elements or rows `rank` owns when they are cut into `shard_size` chunks
 * of the default length. The last chunks may be short or empty, as is that of invalid arguments. */
gradbus_range gradbus_chunk(uint64_t count, int shard_size, int rank);

/* One operation. Ranks must agree on everything but the pointers, the timeout and the stream. */
typedef struct gradbus_op {
  size_t size;
  uint32_t kind;        /* A gradbus_kind. */
  uint32_t reduction;   /* A gradbus_reduction. */
  uint32_t input_type;  /* A gradbus_dtype. Floating-point types cast to each other. */
  uint32_t reduce_type; /* Each input is rounded to this before it is reduced. */
  uint32_t output_type;
  int32_t root; /* Of a broadcast. */
  double scale; /* Multiplies the reduced value, before it is rounded. */
  const gradbus_tensor* tensors;
  size_t tensor_count;
  uint64_t timeout_ms; /* 0 means the group's. */
  /* For GPU memory: a cudaStream_t or CUstream. The operation begins once the work now queued on it
   * has run. The stream's later work does not wait; see gradbus_stream_wait. NULL, as in the
   * shorthands below, is the default stream. */
  void* stream;
  uint32_t level; /* Of a gradient: 1, 2 or 3. 0 means 1. */
  uint32_t flags; /* Of a gradient: gradbus_gradient_flag values, or-ed. */
  int32_t peer;   /* Of a message: the other rank, which may be this one. */
  int32_t tag;    /* Of a message: any number. */
} gradbus_op;
#define GRADBUS_OP_INIT {sizeof(gradbus_op), 0, 0, 0, 0, 0, 0, 1.0, NULL, 0, 0, NULL, 0, 0, 0, 0}

/* Queues an operation and returns at once. A group's collectives run in the order of submission, so
 * one may read what an earlier one writes, and on host memory they allocate nothing. `op` and its
 * array are copied. The buffers belong to gradbus until the fence is done or has failed. A group's
 * first message takes a round trip to the daemon, as does GPU memory that no operation has named
 * before.
 *
 * If the stream is capturing a CUDA graph, a collective runs at each replay instead. A stream of
 * the capture must then wait for its fence, which counts as done from then on. */
gradbus_status gradbus_submit(gradbus_group* group, const gradbus_op* op, gradbus_fence* fence);

/* Shorthands for gradbus_submit, with one tensor of `count` elements in all. */
gradbus_status gradbus_all_reduce(gradbus_group* group, const void* input, void* output,
                                  uint64_t count, gradbus_dtype type, gradbus_reduction reduction,
                                  gradbus_fence* fence);
gradbus_status gradbus_reduce_scatter(gradbus_group* group, const void* input, void* output,
                                      uint64_t count, gradbus_dtype type,
                                      gradbus_reduction reduction, gradbus_fence* fence);
gradbus_status gradbus_all_gather(gradbus_group* group, const void* input, void* output,
                                  uint64_t count, gradbus_dtype type, gradbus_fence* fence);
gradbus_status gradbus_broadcast(gradbus_group* group, void* buffer, uint64_t count,
                                 gradbus_dtype type, int root, gradbus_fence* fence);
gradbus_status gradbus_barrier(gradbus_group* group, gradbus_fence* fence);
gradbus_status gradbus_send(gradbus_group* group, const void* input, uint64_t count,
                            gradbus_dtype type, int peer, int tag, gradbus_fence* fence);
gradbus_status gradbus_recv(gradbus_group* group, void* output, uint64_t count, gradbus_dtype type,
                            int peer, int tag, gradbus_fence* fence);

/* ---- Fences ---- */

/* Returns GRADBUS_OK, GRADBUS_PENDING, or why the operation failed, and never blocks. After a
 * failure the group's later operations fail too, until gradbus_rejoin. */
gradbus_status gradbus_test(gradbus_group* group, gradbus_fence fence);

/* Like gradbus_test for a message, but returns GRADBUS_OK as soon as the peer's side has matched.
 */
gradbus_status gradbus_test_matched(gradbus_group* group, gradbus_fence fence);

/* Returns the range that holds the fences of all collectives of `fence`'s generation. They grow in
 * the order of submission, and when one has succeeded, so have the lower ones in its range.
 * Messages finish in any order, so the range of a message holds only its own fence. */
gradbus_range gradbus_generation_fences(gradbus_fence fence);

/* A timeout that never expires. The wait still ends at the operation's own deadline. */
#define GRADBUS_FOREVER UINT64_MAX

/* Like gradbus_test, but waits up to `timeout_ms`. GRADBUS_PENDING leaves the operation running. */
gradbus_status gradbus_wait(gradbus_group* group, gradbus_fence fence, uint64_t timeout_ms);

/* The exit code of a process that gradbus_stream_wait has ended. */
#define GRADBUS_EXIT_STREAM_FAILED 70

/* Holds the later work of `stream` until an operation on GPU memory is done, and blocks no thread.
 * It returns a failure that is known by now. If the operation fails later, the process prints the
 * cause and exits before the stream goes on, unless it has called gradbus_enable_recovery. */
gradbus_status gradbus_stream_wait(gradbus_group* group, gradbus_fence fence, void* stream);

/* The daemon batches kernels, for up to 10 ms, until a thread waits for their operation or a stream
 * arrives at gradbus_stream_wait. These are the two halves of that call. A side stream whose work
 * is not urgent can wait lazily, which leaves the batching on. The stream that needs the result
 * then flushes, which ends the batching up to that fence when the stream gets there, and holds
 * nothing. */
gradbus_status gradbus_stream_wait_lazily(gradbus_group* group, gradbus_fence fence, void* stream);
gradbus_status gradbus_stream_flush(gradbus_group* group, gradbus_fence fence, void* stream);

/* Says that this process outlives failures on GPUs. From now on a failure releases the waiting
 * streams, whose later work sees undefined outputs. So confirm each fence with gradbus_wait before
 * you queue anything that lasts, such as an optimizer's step, or read a result. Those streams may
 * also still copy into the failed operation's buffers, until gradbus_rejoin or gradbus_leave. */
void gradbus_enable_recovery(void);

/* Makes a descriptor that becomes readable once the fence is done or has failed; gradbus_test then
 * says which. The caller closes it. */
gradbus_status gradbus_fence_fd(gradbus_group* group, gradbus_fence fence, int* fd);

/* Statistics of a collective's whole result, as stored. Every rank gets the same. Those of a
 * message are zero. On GPUs, no kernel sees an all-gather, a broadcast or a scatter that does not
 * cast, so its sum of squares is NaN and its counts are zero. */
typedef struct gradbus_result {
  size_t size;
  double sum_of_squares;
  uint64_t nonfinite_count;      /* NaNs and infinities in the result. */
  uint32_t nonfinite_rank_count; /* How many ranks handed one in. */
  int32_t nonfinite_ranks[GRADBUS_MAX_LISTED_RANKS];
  int32_t source; /* Of a receive from GRADBUS_ANY_SOURCE: the sender. Otherwise it is -1. */
} gradbus_result;
#define GRADBUS_RESULT_INIT {sizeof(gradbus_result), 0.0, 0, 0, {0}, 0}

/* Like gradbus_test, and fills `result` on success. A group keeps its last 16,384 results. */
gradbus_status gradbus_get_result(gradbus_group* group, gradbus_fence fence,
                                  gradbus_result* result);

/* ---- Snapshots ---- */

/* A group's ranks can commit their state after each step, and all go back to the same step after a
 * failure. The daemon keeps the snapshots in shared memory, and on several nodes each is mirrored
 * to another. They last while any rank is in the group, or `gradbus run` can restart one.
 *
 * Every rank makes the collective calls at the same place among the group's other collectives, and
 * a rank makes one call at a time. A rank that fails in one, for lack of memory say, aborts the
 * group. Messages with the tag INT32_MIN are reserved. */

typedef enum gradbus_buffer_flag {
  /* Has the same bytes on all ranks that commit a replicated buffer of this name. Those on a node
   * share the copying. A commit compares samples, and is refused with GRADBUS_MISMATCH if they
   * differ. */
  GRADBUS_REPLICATED = 1,
  /* Is copied by a thread after the commit has returned. Neither change nor free it until
   * gradbus_snapshot_wait_for_copies, a collective snapshot call or gradbus_leave has returned. */
  GRADBUS_BACKGROUND = 2
} gradbus_buffer_flag;

/* A part of a rank's state, on the host or a GPU. Calls wait for all queued work of that GPU. */
typedef struct gradbus_buffer {
  size_t size;
  const char* name; /* Unique among the buffers of one call. */
  void* data;
  uint64_t bytes;
  uint32_t flags; /* gradbus_buffer_flag values, or-ed. Restoring ignores them. */
  uint32_t reserved;
} gradbus_buffer;
#define GRADBUS_BUFFER_INIT {sizeof(gradbus_buffer), NULL, NULL, 0, 0, 0}

#define GRADBUS_NO_STEP (-1)

/* Finds the newest step that is whole for all ranks, or GRADBUS_NO_STEP, and discards the others.
 * It is collective, and comes first after each join and rejoin. Survivors must restore that step
 * too. It returns GRADBUS_MISMATCH if a step that was once whole has been lost with all copies. */
gradbus_status gradbus_snapshot_agree(gradbus_group* group, int64_t* step);

/* Commits the buffers as `step`, which is not negative and exceeds the last committed or agreed
 * one. It is collective. Once it has returned, a failure leads back to this step or to the commit
 * before it. Buffers may differ between ranks and between steps. */
gradbus_status gradbus_snapshot_commit(gradbus_group* group, int64_t step,
                                       const gradbus_buffer* buffers, size_t count);

/* Waits until the last commit is whole on all ranks, with its mirrors. It is collective. */
gradbus_status gradbus_snapshot_wait(gradbus_group* group);

/* Waits until this rank's background buffers are copied. It may run beside the other calls. */
gradbus_status gradbus_snapshot_wait_for_copies(gradbus_group* group);

/* These two read what this rank has committed in the agreed step, until the next commit. After a
 * shrink, that is what it committed under its former number. Neither waits for other ranks.
 * Restoring writes nothing if a name is unknown or a size differs. */
gradbus_status gradbus_snapshot_size(gradbus_group* group, const char* name, uint64_t* bytes);
gradbus_status gradbus_snapshot_restore(gradbus_group* group, const gradbus_buffer* buffers,
                                        size_t count);

/* Frees the group's snapshots, so that the next agreement finds none. It is collective. */
gradbus_status gradbus_snapshot_discard(gradbus_group* group);

/* For a language binding: has the collective calls above ask `check` ten times a second while they
 * wait. If it returns other than 0, they abort the group. NULL is allowed. */
gradbus_status gradbus_snapshot_set_interrupt_check(gradbus_group* group, int (*check)(void));

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif /* GRADBUS_H_ */
