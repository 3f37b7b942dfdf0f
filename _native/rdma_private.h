#pragma once

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>

#include "rdma.h"
#include "verbs_abi.h"

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* libibverbs. Each member is the function of that name with `ibv_` before it. */
struct msgr_verbs {
	struct ibv_device **(*get_device_list)(int *count);
	void (*free_device_list)(struct ibv_device **list);
	const char *(*get_sysfs_path)(void);
	struct ibv_context *(*open_device)(struct ibv_device *device);
	int (*close_device)(struct ibv_context *context);
	int (*query_device)(struct ibv_context *context, struct ibv_device_attr *attr);
	int (*query_port)(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr);
	int (*query_pkey)(struct ibv_context *context, uint8_t port, int index, uint16_t *pkey);
	ssize_t (*query_gid_table)(struct ibv_context *context, struct ibv_gid_entry *entries,
				   size_t room, uint32_t flags, size_t entry_size);
	int (*get_async_event)(struct ibv_context *context, struct ibv_async_event *event);
	void (*ack_async_event)(struct ibv_async_event *event);
	const char *(*event_type_str)(int type);
	const char *(*wc_status_str)(int status);
	struct ibv_pd *(*alloc_pd)(struct ibv_context *context);
	int (*dealloc_pd)(struct ibv_pd *pd);
	struct ibv_mr *(*reg_mr_iova2)(struct ibv_pd *pd, void *address, size_t size, uint64_t iova,
				       unsigned int access);
	int (*dereg_mr)(struct ibv_mr *mr);
	struct ibv_comp_channel *(*create_comp_channel)(struct ibv_context *context);
	int (*destroy_comp_channel)(struct ibv_comp_channel *channel);
	struct ibv_cq *(*create_cq)(struct ibv_context *context, int size, void *cq_context,
				    struct ibv_comp_channel *channel, int vector);
	int (*destroy_cq)(struct ibv_cq *cq);
	int (*get_cq_event)(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **context);
	void (*ack_cq_events)(struct ibv_cq *cq, unsigned int count);
	struct ibv_qp *(*create_qp)(struct ibv_pd *pd, struct ibv_qp_init_attr *attr);
	int (*modify_qp)(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask);
	int (*destroy_qp)(struct ibv_qp *qp);
	int (*fork_init)(void);
};

extern struct msgr_verbs msgr_ibv;
/* IBV_FORK_*: how registered memory fares in a fork. */
extern int msgr_fork_support;
/* Goes up in a forked child. An object of an older generation belongs to the parent. */
extern unsigned int msgr_generation;

struct msgr_symbol {
	const char *name, *version;
	void *target;
};

/* Returns NULL, or the name of the first symbol that is missing. */
const char *msgr_resolve(void *library, const struct msgr_symbol *symbols, size_t count);
int msgr_set_nonblocking(int fd);

/* For calls that fail with NULL or -1. Not every provider sets errno when it should. */
static inline int msgr_errno(void)
{
	return errno ? -errno : -EIO;
}

/* After a reset the kernel has destroyed everything itself, and answers EIO. */
static inline int msgr_unless_gone(int error)
{
	return error == EIO ? 0 : -error;
}

struct msgr_device {
	struct ibv_context *context;
	atomic_uint next_vector;
	struct ibv_device_attr attr;
	atomic_uint references;
	unsigned int generation;
	pthread_mutex_t lock; /* for `shared`, and for letting go of a domain */
	struct msgr_domain *shared;
};

static inline bool msgr_is_iwarp(struct msgr_device *device)
{
	return device->context->device->transport_type == IBV_TRANSPORT_IWARP;
}

struct msgr_domain {
	struct msgr_device *device;
	struct ibv_pd *pd;
	atomic_uint references;
	unsigned int access; /* for every registration */
	bool has_windows;
	uint64_t lent; /* how much address space its loans have used */
};

struct msgr_pin {
	struct msgr_domain *domain;
	struct ibv_mr *mr;
	uint64_t iova;
	bool writable;
};

enum {
	MSGR_SEND_DEPTH = 128,
	MSGR_MAX_WINDOWS = 1024, /* for each link */
	/* Credits go back on their own once this fraction of them is owed. */
	MSGR_CREDIT_SHARES = 4,
	/* Slots that data may not use: one for each share, and one for the goodbye. */
	MSGR_RESERVED_SLOTS = MSGR_CREDIT_SHARES + 1,
};

struct msgr_pool {
	struct msgr_pool_shape shape;
	uint8_t *start; /* the ring, then the slots */
	size_t size;
	struct ibv_mr *mr;
};

/* Whether a link has no spare pool, or one that it has yet to use, or one that it has left. */
enum msgr_resizing { MSGR_STEADY, MSGR_PREPARED, MSGR_DRAINING };

struct msgr_arrival {
	uint32_t slot;
	const uint8_t *next, *end;
};

struct msgr_window {
	struct ibv_mw *mw;
	uint32_t key, former_key; /* a bind names the window by the key that it had before */
	struct ibv_mw_bind_info bind;
	struct msgr_window *next; /* in its loan */
	uint64_t closed_by; /* the ticket after which it is not bound */
};

struct msgr_window_request {
	struct msgr_window *window;
	int opcode;
	bool has_ticket;
};

struct msgr_windows {
	uint32_t count, free_count, head, tail;
	struct msgr_window all[MSGR_MAX_WINDOWS], *free[MSGR_MAX_WINDOWS];
	struct msgr_window_request queue[2 * MSGR_MAX_WINDOWS];
};

struct msgr_link {
	struct msgr_link_config config;
	unsigned int generation;
	int error;
	struct msgr_completion failure;
	bool iwarp, armed;
	bool may_send; /* a listener waits for the first arrival */

	struct msgr_device *device;
	struct ibv_context_ops *ops;
	struct msgr_domain *domain;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct msgr_cm *cm;
	uint64_t moved;

	struct msgr_pool pool, spare;
	enum msgr_resizing resizing;
	uint32_t spare_slots, spare_sends; /* how many may still use the pool that it has left */
	uint32_t fillers; /* how many it must send before the peer's slots are all of the new size */
	bool in_spare[MSGR_MAX_SLOTS];

	/* Lending and writing. */
	struct msgr_windows *windows;
	uint32_t loans;
	uint64_t issued, finished, watched; /* tickets */
	bool has_written;

	/* Sending. Counters of requests and of ring bytes run freely and wrap. */
	uint32_t max_inline, peer_slot_size, peer_credits, credits;
	uint32_t posted, signalled, retired;
	uint32_t ring_head, ring_signalled, ring_tail;
	uint32_t ring_after[MSGR_SEND_DEPTH];

	/* Receiving. A slot is posted, or holds an arrival, or is spent and about to be posted. */
	uint32_t owed, first_arrival, arrival_count, spent_count;
	struct msgr_arrival arrivals[MSGR_MAX_SLOTS];
	uint32_t spent[MSGR_MAX_SLOTS];
};

static inline bool msgr_is_slot_size(uint32_t size)
{
	return size >= MSGR_MIN_SLOT_SIZE && size <= MSGR_MAX_SLOT_SIZE;
}

/* Keeps the first error, and returns it. */
static inline int msgr_link_fail(struct msgr_link *link, int error)
{
	if (!link->error)
		link->error = error;
	return link->error;
}

int msgr_pool_create(struct msgr_link *link, struct msgr_pool_shape shape, struct msgr_pool *pool);
void msgr_pool_free(struct msgr_pool *pool);

int msgr_link_post_receives(struct msgr_link *link);
void msgr_link_post_windows(struct msgr_link *link);
void msgr_link_say_goodbye(struct msgr_link *link);

int msgr_domain_get(struct msgr_device *device, bool relaxed_ordering, struct msgr_domain **domain);
struct ibv_mr *msgr_register(struct msgr_domain *domain, void *address, size_t size, uint64_t iova,
			     unsigned int access);
bool msgr_pin_covers(const struct msgr_link *link, const struct msgr_pin *pin,
		     const struct msgr_run *runs, size_t count);
/* Once the link has stopped: those that may still be bound, or all. */
void msgr_link_free_windows(struct msgr_link *link, bool all);
void msgr_cm_free(struct msgr_cm *cm);
