/*
 * A strict stand-in for libibverbs. See __init__.py for what it enforces and how to drive it.
 *
 * All processes map one file, `struct fabric`. Whoever posts a send plays both cards: it checks
 * the path, copies into the other process, and adds the completions. So a receiver needs no
 * processor time, as with hardware.
 *
 * A protection domain's lock is held while bytes enter it, and while its keys, windows or queue
 * pairs are withdrawn. A completion queue's lock is taken inside that, never around it.
 */
#pragma once
#define _GNU_SOURCE

#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

enum {
	MAX_DEVICES = 256,
	MAX_PORTS = 2,
	MAX_GIDS = 32,
	MAX_PKEYS = 8,
	MAX_QUEUES = 8192,
	MAX_MRS = 16384,
	MAX_MWS = 65536,
	MAX_MWS_PER_CONTEXT = 16384,
	MAX_WR = 256,
	MAX_CQE = 512,
	MAX_MESSAGE = 1 << 30,
};

/* A region's key is this bit and its index. A window's has its index above the program's 8 bits. */
#define KEY_OF_MR (1u << 31)
#define KEY_OF_MW (1u << 30)

/*
 * What commands cost a core. Registration follows UCX's model, of 16 us and 0.06 ns a byte. The
 * rest is our guess: any command costs that fixed part, and unpinning a third of pinning.
 */
enum { COMMAND_NS = 16000, PIN_PS_PER_BYTE = 60, UNPIN_PS_PER_BYTE = 20 };

enum wire { WIRE_GOOD, WIRE_CUT, WIRE_SILENT };

/* These three are written by __init__.py, which has their twins. */
struct row {
	uint8_t gid[16];
	uint32_t valid, type, ifindex, network;
};

struct port {
	_Atomic uint64_t bytes_sent, bytes_written;
	uint32_t infiniband, active, mtu, lid, grh_required, wire, wire_mtu;
	uint32_t last_mtu, last_traffic_class, last_sl, last_pkey, last_global;
	uint32_t last_timeout, last_retry_count, last_rnr_retry;
	_Atomic uint32_t flow_mask;
	uint16_t pkeys[MAX_PKEYS];
	struct row rows[MAX_GIDS];
};

struct card {
	char host[32], name[32];
	_Atomic uint64_t copy_ns, charged_ns, commands, pkey_reads, binds, invalidations, access_errors;
	_Atomic uint64_t registrations, relaxed_registrations, registered_bytes, pinned_bytes;
	_Atomic uint32_t listed, incarnation, resets, contexts, objects, spurious_rnrs, vector_mask;
	uint32_t open_errno, max_inline, late_completions, port_count;
	uint32_t windows, bind_fails, ignores_iova, vectors, transport, vendor_id;
	struct port ports[MAX_PORTS];
};

/* Every shared object begins with its owner, which is 0 while it is free. */
struct shared_pd {
	_Atomic pid_t owner;
	bool has_lock;
	pthread_mutex_t lock;
};

struct shared_mr {
	_Atomic pid_t owner;
	uint32_t key, pd, access;
	uint64_t address, iova, size;
};

struct shared_mw {
	_Atomic pid_t owner;
	uint32_t key; /* 0 unless it is bound */
	uint32_t qpn, mr, access;
	uint64_t iova, size;
};

struct entry {
	struct ibv_wc wc;
	uint32_t retires; /* for a send, how many of its queue's requests are now done */
	bool is_send;
};

struct shared_cq {
	_Atomic pid_t owner;
	bool has_lock, armed;
	pthread_mutex_t lock;
	uint32_t size, channel;
	_Atomic uint32_t head, announced, tail;
	struct entry entries[MAX_CQE];
};

struct receive {
	uint64_t wr_id;
	struct ibv_sge sge;
};

struct shared_qp {
	_Atomic pid_t owner;
	_Atomic uint32_t qpn, state;
	uint32_t card, resets, context, pd, recv_cq, port;
	uint32_t access, mtu, dest_qpn, rq_psn, sq_psn, rnr_retry;
	uint16_t pkey, lid;
	struct ibv_ah_attr av;
	struct row source;
	_Atomic uint32_t rq_head, rq_tail;
	struct receive rq[MAX_WR];
};

struct fabric {
	uint64_t card_size; /* as __init__.py has it */
	struct card cards[MAX_DEVICES];
	_Atomic uint32_t serial;
	struct shared_pd pds[MAX_QUEUES];
	struct shared_cq cqs[MAX_QUEUES];
	struct shared_qp qps[MAX_QUEUES];
	struct shared_mr mrs[MAX_MRS];
	struct shared_mw mws[MAX_MWS];
};

/* What a context's pipe carries. An event of a queue with subject 0 goes to the oldest. */
struct notice {
	int32_t type;
	uint32_t subject;
};

struct context {
	struct ibv_context ibv;
	struct card *card;
	pid_t pid;
	uint32_t serial, resets;
	atomic_int objects, windows, unacked;
	struct qp *qps; /* under ibv.mutex */
};

struct pd {
	struct ibv_pd ibv;
	atomic_int users, windows;
};

struct channel {
	struct ibv_comp_channel ibv;
	uint32_t serial;
	struct cq *cq;
};

struct cq {
	struct ibv_cq ibv;
	struct shared_cq *shared;
	struct qp *qp;
	unsigned int unacked, hidden_polls;
};

/* The two ends of a buffer that a send still owns. */
struct fingerprint {
	const uint8_t *address;
	uint32_t size;
	uint8_t first[8], last[8];
};

struct request {
	uint64_t wr_id;
	uint32_t source; /* the key of the region that a WRITE reads, or 0 */
	struct fingerprint print;
};

struct qp {
	struct ibv_qp ibv;
	struct shared_qp *shared;
	struct qp *next;
	struct ibv_qp_cap cap;
	bool signal_all;
	int peer_channel;
	/* Requests between `run` and `posted` are stuck on a silent wire. */
	uint32_t posted, run, retired, receives;
	struct request sent[MAX_WR];
};

extern struct fabric *fabric;
extern pid_t self;

_Noreturn void violation(const char *format, ...) __attribute__((format(printf, 1, 2)));
#define require(condition, ...) ((condition) ? (void)0 : violation(__VA_ARGS__))

/* Checks that it is this process's. */
struct context *context_of(struct ibv_context *context);
static inline bool is_dead(struct context *context)
{
	return context->resets != context->card->resets;
}

void *fail(int error);
void lock(pthread_mutex_t *mutex);
void lock_as(struct card *card, pthread_mutex_t *mutex);
int open_pipe(const char *kind, uint32_t card, uint32_t serial, bool create);
void remove_pipe(const char *kind, uint32_t card, uint32_t serial);

uint64_t now_ns(clockid_t clock);

/* Counts and charges a command. Our own time, to the end of the block, goes to copy_ns. */
#define COMMAND(card) \
	__attribute__((cleanup(end_command))) struct command command = begin_command(card)

struct command {
	struct card *card;
	uint64_t start;
};

struct command begin_command(struct card *card);
void end_command(struct command *command);

int claim(void *table, size_t size, int count, int first);
#define CLAIM_FROM(table, first) \
	claim(fabric->table, sizeof(fabric->table[0]), \
	      sizeof(fabric->table) / sizeof(fabric->table[0]), first)
#define CLAIM(table) CLAIM_FROM(table, 0)
void make_lock(pthread_mutex_t *mutex, bool *made);
void *make(struct context *context, size_t size);
int unmake(struct context *context, void *object);

/* Charges the limit on locked memory, or refunds it. Returns an errno value. */
int pin(long bytes);
/* Where those bytes are in the owner's memory, or 0 if the key does not admit this queue pair. */
uint64_t in_region(struct shared_qp *qp, uint32_t key, uint64_t iova, uint64_t size,
		   uint32_t access);
uint64_t write_target(struct shared_qp *qp, uint32_t key, uint64_t iova, uint64_t size);
struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type);
int dealloc_mw(struct ibv_mw *mw);
/* These return the completion's status. */
int bind_window(struct qp *qp, struct ibv_send_wr *wr);
int invalidate_window(struct qp *qp, uint32_t key);

/* The oldest request that has not run fails with `status`, and all else is flushed. */
void stop_qp(struct qp *qp, int status);
int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad);
int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
int poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *wc);
int req_notify_cq(struct ibv_cq *cq, int solicited_only);
