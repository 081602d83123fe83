/* Two ranks average their gradients. Build: cc all_reduce.c -lgradbus */
#include <gradbus.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { kRanks = 2, kCount = 1000 };

static void check(gradbus_status status) {
  if (status == GRADBUS_OK) return;
  fprintf(stderr, "%s\n", gradbus_last_error());
  _Exit(1);
}

static void train(const char* ticket, int rank) {
  gradbus_client* client = NULL;
  check(gradbus_connect(NULL, &client));

  gradbus_group_options options = GRADBUS_GROUP_OPTIONS_INIT;
  options.ticket = ticket;
  options.rank = rank;
  options.world_size = kRanks;
  gradbus_group* group = NULL;
  check(gradbus_join(client, &options, &group));

  void* memory = NULL;
  check(gradbus_alloc(client, kCount * sizeof(float), &memory));
  float* gradients = memory;
  for (int i = 0; i < kCount; ++i) gradients[i] = (float)(rank + 1);

  gradbus_fence fence = 0;
  check(gradbus_all_reduce(group, gradients, gradients, kCount, GRADBUS_FLOAT32, GRADBUS_AVERAGE,
                           &fence));
  /* The trainer is free to compute here. */
  check(gradbus_wait(group, fence, GRADBUS_FOREVER));

  gradbus_result result = GRADBUS_RESULT_INIT;
  check(gradbus_get_result(group, fence, &result));
  printf("rank %d: average %g, sum of squares %g\n", rank, gradients[0], result.sum_of_squares);
  gradbus_disconnect(client);
}

int main(void) {
  /* One process makes the ticket. Here the ranks inherit it; a file or a flag does as well. */
  char ticket[GRADBUS_TICKET_SIZE];
  gradbus_client* client = NULL;
  check(gradbus_connect(NULL, &client));
  check(gradbus_ticket_create(client, ticket));
  gradbus_disconnect(client);

  for (int rank = 0; rank < kRanks; ++rank) {
    const pid_t child = fork();
    if (child < 0) return 1;
    if (child > 0) continue;
    train(ticket, rank);
    return 0;
  }
  int failed = 0;
  for (int status = 0; wait(&status) > 0;) failed |= status;
  return failed != 0;
}
