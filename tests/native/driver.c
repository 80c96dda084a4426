// driver.py for a processor that is emulated. A request with threads goes through the table of kernels and the thread
// runtime, which the first argument names, and this file stands in for XLA and its pool.
#include <assert.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "xla/ffi/api/c_api.h"

enum { GUARD = 1 << 22, SECONDS = 120, MOST_BUFFERS = 64 };

static long threads;
static void *state;

static XLA_FFI_Error *count_threads(XLA_FFI_ThreadPool_NumThreads_Args *args) {
  *args->num_threads = threads;
  return NULL;
}

static XLA_FFI_Error *schedule(XLA_FFI_ThreadPool_Schedule_Args *args) {
  pthread_t thread;
  assert(!pthread_create(&thread, NULL, (void *(*)(void *))args->task, args->data) && !pthread_detach(thread));
  return NULL;
}

static XLA_FFI_Error *set_state(XLA_FFI_State_Set_Args *args) {
  state = args->state;
  return NULL;
}

static XLA_FFI_Error *get_state(XLA_FFI_State_Get_Args *args) {
  args->state = state;
  return NULL;
}

static void *find(void *library, const char *name) {
  void *address = dlsym(library, name);
  assert(library && address);
  return address;
}

static void call_as_xla(void *runtime, char *name, char **data, long *size, long operands, long count) {
  XLA_FFI_Buffer buffers[MOST_BUFFERS];
  void *table[MOST_BUFFERS];
  int64_t floats[MOST_BUFFERS];
  for (long i = 0; i < count; i++) {
    floats[i] = size[i] / sizeof(float);
    buffers[i] = (XLA_FFI_Buffer){.data = data[i], .rank = 1, .dims = &floats[i]};
    table[i] = &buffers[i];
  }
  XLA_FFI_Api api = {.XLA_FFI_ThreadPool_NumThreads = count_threads, .XLA_FFI_ThreadPool_Schedule = schedule,
                     .XLA_FFI_State_Set = set_state, .XLA_FFI_State_Get = get_state};
  void *attribute = &(XLA_FFI_ByteSpan){name, strlen(name)};
  XLA_FFI_CallFrame frame = {.api = &api, .attrs = {.size = 1, .attrs = &attribute},
                             .args = {.size = operands, .args = table},
                             .rets = {.size = count - operands, .rets = table + operands}};
  XLA_FFI_Handler *instantiate = find(runtime, "instantiate"), *execute = find(runtime, "execute");
  void (*release)(void *) = find(runtime, "release");
  long (*remove_entry)(char *) = find(runtime, "remove_entry");
  assert(!instantiate(&frame) && !execute(&frame) && remove_entry(name) == 1);
  release(state);
  assert(!remove_entry(name));
}

static void protect(char *start, long size, int rights) { assert(!size || !mprotect(start, size, rights)); }

int main(int argc, char **argv) {
  void *runtime = dlopen(argv[1], RTLD_NOW);
  void (*add_entry)(char *, void *, long, long, long) = find(runtime, "add_entry");
  char path[4096], name[128], *base[MOST_BUFFERS], *data[MOST_BUFFERS];
  long items, at_end, operands, size[MOST_BUFFERS], room[MOST_BUFFERS], page = getpagesize();
  while (scanf("%4095s %127s %ld %ld %ld %ld", path, name, &items, &threads, &at_end, &operands) == 6) {
    alarm(SECONDS);
    long count = 0;
    while (getchar() == ' ') assert(count < MOST_BUFFERS && scanf("%ld", &size[count++]) == 1);
    for (long i = 0; i < count; i++) {
      room[i] = (size[i] + page - 1) / page * page;
      base[i] = mmap(NULL, room[i] + 2 * GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      data[i] = base[i] + GUARD + (at_end ? room[i] - size[i] : 0);
      assert(base[i] != MAP_FAILED);
      protect(base[i] + GUARD, room[i], PROT_READ | PROT_WRITE);
      assert(fread(data[i], 1, size[i], stdin) == (size_t)size[i]);
      if (i < operands) protect(base[i] + GUARD, room[i], PROT_READ);
    }

    void *library = dlopen(path, RTLD_NOW);
    void (*work)(char **, long, char *) = find(library, name);
    long last = count - 1;
    char *scratch = memcpy(malloc(size[last] + 1), data[last], size[last]);
    if (threads) {
      add_entry(name, work, items, threads, size[last] / threads);
      call_as_xla(runtime, name, data, size, operands, count);
    } else {
      for (long i = 0; i < items; i++) {
        if (!at_end) memcpy(data[last], scratch, size[last]);
        work(data, at_end ? i : items - 1 - i, data[last]);
      }
    }

    for (long i = operands; i < last; i++) fwrite(data[i], 1, size[i], stdout);
    fflush(stdout);
    for (long i = 0; i < count; i++) munmap(base[i], room[i] + 2 * GUARD);
    free(scratch);
    dlclose(library);
    alarm(0);
  }
}
