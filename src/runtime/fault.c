/* Fault records, the runs that have not settled yet, and the buffers that depend on those. See fault.h. */
#include "runtime/fault.h"
#include "runtime/fault_message.h"

#include "backend/builtin.h"
#include "ir/evaluate.h"

#include <sched.h>
#include <string.h>

enum {
  N_TICKETS = 64,                /* unsettled runs, each a bit of a mask; one more run waits for them */
  FIRST_AWAITED = N_TICKETS,     /* after their records come 64 for runs on other libraries' streams, */
  CAPTURED = FIRST_AWAITED + 64, /* and one for all runs in their graphs */
  N_RECORDS,
};

#define BIT(i) ((uint64_t)1 << (i))

/* Messages. A process has few, and keeps them all. */

typedef struct check {
  struct check *next;
  int64_t number;
  char text[];
} check;

static check *checks;

static const check *find_check(int64_t number) {
  const check *known = checks;
  while (known && known->number != number) known = known->next;
  return known;
}

int64_t tn_check_number(tn_check_kind kind, const char *text) {
  size_t length = strlen(text);
  tn_digest digest = {0};
  tn_digest_bytes(&digest, text, length);
  int64_t number = (int64_t)(digest.word[0] >> 8) * TN_CHECK_KINDS + kind;
  if (find_check(number)) return number;
  check *added = tn_alloc(1, sizeof *added + length + 1);
  if (!added) return 0;
  *added = (check){checks, number};
  memcpy(added->text, text, length + 1);
  checks = added;
  return number;
}

const char *tn_check_text(int64_t number) {
  const check *known = find_check(number);
  return known ? known->text : NULL;
}

tin_status tn_raise_fault(tn_fault fault) {
  if (!fault.check) return TIN_OK;
  const char *text = tn_check_text(fault.check);
  if (!text) return tin_fail(TIN_ERR_DEVICE, "a device has overwritten its fault record");
  return tn_fail_check(text, fault.check, fault.value, fault.bound);
}

/* Each device's records. */

static tin_memory record_at(const tn_device *device, int number) {
  return (tin_memory){device->records, (size_t)number * sizeof(tn_fault)};
}

static tin_status allocate_records(tn_device *device) {
  static const tn_fault clear[N_RECORDS];
  void *base, *seen = NULL;
  if (device->backend == &tn_cuda_backend)
    TN_TRY(tn_cuda_allocate_mapped(device->handle, sizeof clear, &seen, &base));
  else
    TN_TRY(device->backend->allocate(device->handle, sizeof clear, &base));
  if (device->target.host_memory) seen = base;

  if (seen) memcpy(seen, clear, sizeof clear);
  tin_status status = seen ? TIN_OK : device->backend->upload(device->handle, (tin_memory){base}, clear, sizeof clear);
  if (status != TIN_OK) {
    device->backend->free(device->handle, base, sizeof clear);
    return status;
  }
  device->records = base;
  device->mapped_records = seen;
  return TIN_OK;
}

tin_status tn_faults_prepare(int number) {
  return tn_devices[number]->records ? TIN_OK : allocate_records(tn_devices[number]);
}

/* Reads a record, and clears it for the next run. */
static tin_status take_fault(const tn_device *device, int number, tn_fault *fault) {
  static const tn_fault clear;
  if (device->mapped_records) {
    *fault = device->mapped_records[number];
    if (fault->check) device->mapped_records[number] = clear;
    return TIN_OK;
  }
  TN_TRY(device->backend->download(device->handle, fault, record_at(device, number), sizeof *fault));
  return fault->check ? device->backend->upload(device->handle, record_at(device, number), &clear, sizeof clear)
                      : TIN_OK;
}

/* Suspect buffers. */

static tn_buffer *suspect_buffers;

static void set_suspects(tn_buffer *buffer, uint64_t tickets) {
  if (tickets && !buffer->suspects) {
    buffer->previous_suspect = NULL;
    buffer->next_suspect = suspect_buffers;
    if (suspect_buffers) suspect_buffers->previous_suspect = buffer;
    suspect_buffers = buffer;
  } else if (!tickets && buffer->suspects) {
    *(buffer->previous_suspect ? &buffer->previous_suspect->next_suspect : &suspect_buffers) = buffer->next_suspect;
    if (buffer->next_suspect) buffer->next_suspect->previous_suspect = buffer->previous_suspect;
  }
  buffer->suspects = tickets;
}

void tn_faults_forget(tn_buffer *buffer) { set_suspects(buffer, 0); }

/* Unsettled runs. */

typedef struct ticket {
  int device;
  int64_t thread;
  int64_t launched; /* by `ticks`; 0 until all its work has been given to the device */
} ticket;

typedef struct unreported_fault {
  int64_t thread;
  tn_fault fault;
} unreported_fault;

static ticket tickets[N_TICKETS];
static uint64_t unsettled;
static int64_t ticks;
static TN_LIST(unreported_fault) unreported; /* at most one for each thread */

/* Unlike a pthread_t, it never comes to mean another thread. */
static int64_t this_thread(void) {
  static _Thread_local int64_t number;
  return number ? number : (number = ++ticks);
}

static unreported_fault *unreported_of(int64_t thread) {
  for (int i = 0; i < unreported.count; i++)
    if (unreported.at[i].thread == thread) return &unreported.at[i];
  return NULL;
}

static tin_status settle_ticket(int number) {
  const ticket *run = &tickets[number];
  tn_fault fault;
  TN_TRY(take_fault(tn_devices[run->device], number, &fault));
  for (tn_buffer *buffer = suspect_buffers, *next; buffer; buffer = next) {
    next = buffer->next_suspect;
    if (buffer->suspects & BIT(number) && !buffer->fault.check) buffer->fault = fault;
    set_suspects(buffer, buffer->suspects & ~BIT(number));
  }
  unsettled &= ~BIT(number);
  if (!fault.check || unreported_of(run->thread)) return TIN_OK;
  return TN_PUSH(&unreported, (unreported_fault){run->thread, fault}) ? TIN_OK : TIN_ERR_MEMORY;
}

/* The runs on `device` that had been launched by `time`. */
static uint64_t launched_on(int device, int64_t time) {
  uint64_t found = 0;
  for (uint64_t left = unsettled; left; left &= left - 1) {
    const ticket *run = &tickets[__builtin_ctzll(left)];
    if (run->device == device && run->launched && run->launched <= time) found |= left & -left;
  }
  return found;
}

static tin_status wait_unlocked(const tn_device *device) {
  int depth = tn_unlock();
  tin_status status = tn_device_wait(device);
  tn_relock(depth);
  return status;
}

/* Waits for a device, and settles its runs. Other threads may launch more meanwhile. */
static tin_status settle_device(int number) {
  int64_t time = ticks;
  tin_status status = wait_unlocked(tn_devices[number]);
  for (uint64_t done = launched_on(number, time); done && status == TIN_OK; done &= done - 1)
    status = settle_ticket(__builtin_ctzll(done));
  return status;
}

static tin_status raise_unreported(void) {
  unreported_fault *own = unreported.count ? unreported_of(this_thread()) : NULL;
  if (!own) return TIN_OK;
  tn_fault fault = own->fault;
  *own = unreported.at[--unreported.count];
  return tn_raise_fault(fault);
}

tin_status tn_device_synchronize(int device) {
  if (tn_devices[device]->backend->synchronize || launched_on(device, ticks)) TN_TRY(settle_device(device));
  return raise_unreported();
}

tin_status tn_buffer_verify(const tn_buffer *buffer) {
  if (launched_on(buffer->device, ticks)) TN_TRY(settle_device(buffer->device));
  while (buffer->suspects) TN_TRY(settle_device(tickets[__builtin_ctzll(buffer->suspects)].device));
  TN_TRY(raise_unreported());
  return tn_raise_fault(buffer->fault);
}

/* Running a plan. */

static _Thread_local tn_fault latest_fault;

static bool reads_slot(const tn_plan *plan, int slot) {
  for (const tn_action *action = plan->actions.at; action < plan->actions.at + plan->actions.count; action++) {
    const tin_kernel *kernel = action->step->kernel;
    for (int i = 0; i < action->step->n_buffers; i++)
      if (plan->locations.at[action->first_location + i].slot == slot && (!kernel || kernel->buffers[i].read))
        return true;
  }
  return false;
}

static bool replaces_slot(const tn_plan *plan, int slot) {
  for (int i = 0; i < plan->outputs.count; i++)
    if (plan->outputs.at[i].slot == slot) return plan->outputs.at[i].whole && !reads_slot(plan, slot);
  return false;
}

tin_status tn_plan_admit(const tn_plan *plan, tn_buffer *const *slots) {
  for (int slot = 0; slot < plan->n_slots; slot++)
    if (slots[slot]->fault.check && !replaces_slot(plan, slot)) return tn_raise_fault(slots[slot]->fault);
  return TIN_OK;
}

tin_status tn_faults_begin_run(const tn_plan *plan, tn_checked_run *run) {
  *run = (tn_checked_run){.record = {&run->on_host}, .ticket = -1};
  latest_fault = (tn_fault){0};
  if (plan->record_device < 0 || tn_devices[plan->record_device]->target.host_memory) return TIN_OK;
  for (int i = 0; !~unsettled; i = (i + 1) % N_TICKETS) TN_TRY(settle_device(tickets[i].device));
  run->ticket = __builtin_ctzll(~unsettled);
  run->record = record_at(tn_devices[plan->record_device], run->ticket);
  tickets[run->ticket] = (ticket){plan->record_device, this_thread()};
  unsettled |= BIT(run->ticket);
  return TIN_OK;
}

/* An input may be suspect, or may have turned out to be faulted while the plan was being launched. */
static void pass_on_from_inputs(const tn_plan *plan, tn_buffer *const *slots) {
  uint64_t suspects[64] = {0}, doubtful = 0; /* by the bits of tn_graph_output.inputs */
  tn_fault fault = {0};
  uint64_t faulted = 0;
  for (int slot = 0; slot < plan->n_slots; slot++) {
    tn_buffer *buffer = slots[slot];
    if (buffer->fault.check && replaces_slot(plan, slot)) buffer->fault = (tn_fault){0};
    if (buffer->fault.check) {
      fault = buffer->fault;
      faulted |= BIT(slot % 64);
    }
    suspects[slot % 64] |= buffer->suspects;
    if (buffer->suspects) doubtful |= BIT(slot % 64);
  }
  for (int i = 0; (doubtful || faulted) && i < plan->outputs.count; i++) {
    tn_buffer *buffer = slots[plan->outputs.at[i].slot];
    uint64_t inputs = plan->outputs.at[i].inputs, inherited = buffer->suspects;
    for (uint64_t left = inputs & doubtful; left; left &= left - 1) inherited |= suspects[__builtin_ctzll(left)];
    set_suspects(buffer, inherited);
    if (inputs & faulted) buffer->fault = fault;
  }
}

void tn_faults_end_run(const tn_plan *plan, tn_buffer *const *slots, const tn_checked_run *run) {
  bool any_doubt = false;
  for (int slot = 0; slot < plan->n_slots; slot++) any_doubt |= slots[slot]->suspects || slots[slot]->fault.check;
  if (any_doubt) pass_on_from_inputs(plan, slots);

  latest_fault = run->on_host;
  if (run->ticket >= 0) tickets[run->ticket].launched = ++ticks;
  for (int i = 0; (run->ticket >= 0 || run->on_host.check) && i < plan->outputs.count; i++) {
    tn_buffer *buffer = slots[plan->outputs.at[i].slot];
    if (!plan->outputs.at[i].checked) continue;
    if (run->ticket >= 0)
      set_suspects(buffer, buffer->suspects | BIT(run->ticket));
    else
      buffer->fault = run->on_host;
  }
}

void tn_faults_abandon_run(const tn_checked_run *run) {
  if (run->ticket < 0) return;
  const tn_device *device = tn_devices[tickets[run->ticket].device];
  bool was_muted = tn_mute_errors(true);
  if (wait_unlocked(device) == TIN_OK) take_fault(device, run->ticket, &(tn_fault){0});
  tn_mute_errors(was_muted);
  unsettled &= ~BIT(run->ticket);
}

tin_status tn_plan_verdict(void) { return tn_raise_fault(latest_fault); }

/* Runs on other libraries' streams. */

tin_status tn_faults_begin_on_stream(tn_device *device, void *stream, tn_checked_run *run) {
  bool is_capturing;
  TN_TRY(device->streams->is_capturing(device->handle, stream, &is_capturing));
  *run = (tn_checked_run){record_at(device, CAPTURED), .ticket = -1};
  if (is_capturing) return TIN_OK;

  while (!~device->awaited_records) {
    int depth = tn_unlock();
    sched_yield();
    tn_relock(depth);
  }
  run->ticket = __builtin_ctzll(~device->awaited_records);
  device->awaited_records |= BIT(run->ticket);
  run->record = record_at(device, FIRST_AWAITED + run->ticket);
  device->mapped_records[FIRST_AWAITED + run->ticket] =
      (tn_fault){TN_FAULT_PENDING, TN_FAULT_PENDING, TN_FAULT_PENDING};
  return TIN_OK;
}

static bool is_pending(const volatile tn_fault *record) {
  return record->check == TN_FAULT_PENDING || record->value == TN_FAULT_PENDING || record->bound == TN_FAULT_PENDING;
}

/* It spins, as the driver's own waits do. Asking the stream now and then ends the wait if the device has failed. */
static tin_status await_record(const tn_device *device, void *stream, const volatile tn_fault *record) {
  enum { SPINS_FOR_A_QUERY = 1024 };
  bool is_idle = false;
  for (int64_t spins = 1; is_pending(record) && !is_idle; spins++) {
    sched_yield();
    if (spins % SPINS_FOR_A_QUERY == 0) TN_TRY(device->streams->is_idle(device->handle, stream, &is_idle));
  }
  return TIN_OK;
}

tin_status tn_faults_end_on_stream(tn_device *device, void *stream, const tn_checked_run *run, tin_status status) {
  if (run->ticket < 0)
    return status == TIN_OK ? device->streams->assert_clear(device->handle, stream, run->record) : status;

  const volatile tn_fault *record = &device->mapped_records[FIRST_AWAITED + run->ticket];
  int depth = tn_unlock();
  tin_status waited = await_record(device, stream, record);
  tn_relock(depth);
  device->awaited_records &= ~BIT(run->ticket);
  TN_TRY(status);
  TN_TRY(waited);
  return tn_raise_fault(*record);
}
