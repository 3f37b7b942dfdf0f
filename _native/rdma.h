/*
 * RDMA devices, and links: reliable byte streams over RC queue pairs.
 *
 * Failures are negative errno values. Calls marked "blocks" belong in a worker thread. A device
 * may be used by several threads at once, and a link by one at a time. In a forked child, every
 * inherited object is inert: using a link is -ECHILD, and freeing anything does nothing.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

struct msgr_device;
struct msgr_domain;
struct msgr_link;
struct msgr_pin;
struct msgr_window;

/* Loads libibverbs once, and returns NULL or why it cannot. It precedes all else. Blocks. */
const char *msgr_verbs_load(void);
const char *msgr_verbs_sysfs(void);

struct msgr_name {
	char text[64];
};

struct msgr_port {
	bool iwarp, siw, ethernet, active, grh_required;
	uint16_t lid;
	uint32_t mtu, max_message, gid_rows, pkeys;
};

enum msgr_gid_type { MSGR_GID_IB, MSGR_GID_ROCE1, MSGR_GID_ROCE2 };

struct msgr_gid {
	uint8_t raw[16];
	uint32_t port, index, ifindex;
	enum msgr_gid_type type;
};

enum msgr_event_kind { MSGR_EVENT_OTHER, MSGR_EVENT_LINK, MSGR_EVENT_LINK_RESET, MSGR_EVENT_PORT,
		       MSGR_EVENT_PORT_DOWN, MSGR_EVENT_FATAL };

struct msgr_event {
	enum msgr_event_kind kind;
	uintptr_t subject; /* a link's id, or a port */
	const char *name;
};

/* All of these block. Those that fill an array return how many entries there are. */
int msgr_device_names(struct msgr_name *names, int room);
int msgr_device_open(const char *name, struct msgr_device **device);
int msgr_device_is_listed(struct msgr_device *device);
int msgr_device_port(struct msgr_device *device, uint8_t number, struct msgr_port *port);
int msgr_device_gids(struct msgr_device *device, struct msgr_gid *gids, int room);
int msgr_device_pkey(struct msgr_device *device, uint8_t port, int index);

int msgr_device_ports(struct msgr_device *device);
int msgr_device_fd(struct msgr_device *device);
/* Takes and acknowledges one event. -EAGAIN if there is none. */
int msgr_device_event(struct msgr_device *device, struct msgr_event *event);
/* The device closes once its opener and all its links have let go. */
void msgr_device_put(struct msgr_device *device);

enum { MSGR_MIN_SLOTS = 16, MSGR_MAX_SLOTS = 256, MSGR_MIN_SLOT_SIZE = 64,
       MSGR_MAX_SLOT_SIZE = 1048576, MSGR_MIN_RING_SIZE = 4096 };

struct msgr_pool_shape {
	uint32_t slot_size; /* for receiving */
	uint32_t ring_size; /* for sending: a power of two */
};

struct msgr_link_config {
	uintptr_t id;
	bool dialler, relaxed_ordering;
	uint8_t port;
	uint16_t pkey_index;
	uint32_t slots;
	struct msgr_pool_shape pool;
};

struct msgr_path {
	uint8_t gid[16];
	bool with_grh;
	uint8_t gid_index, traffic_class, sl;
	uint16_t lid;
	uint32_t mtu, qpn, send_psn, receive_psn, flow_label;
};

/* Blocks. On failure `step` names the verb. */
int msgr_link_create(struct msgr_device *device, const struct msgr_link_config *config,
		     struct msgr_link **link, const char **step);
uint32_t msgr_link_qpn(struct msgr_link *link);
int msgr_link_fd(struct msgr_link *link);
int msgr_link_set_peer(struct msgr_link *link, uint32_t slots, uint32_t slot_size);
/* RoCE and InfiniBand. Blocks. */
int msgr_link_connect(struct msgr_link *link, const struct msgr_path *path);
/* If it has a loan or an unfinished ticket, stops it, so that the card touches no pin for it. */
int msgr_link_withdraw(struct msgr_link *link);
/* Blocks: Soft-RoCE waits for packets that are queued, siw for TCP. */
void msgr_link_free(struct msgr_link *link);

/*
 * Pins another pool, to which the link moves as soon as it can send. The peer must know of resizing.
 * It is -EBUSY until the last has finished. A failure leaves the link as it was.
 */
int msgr_link_resize(struct msgr_link *link, struct msgr_pool_shape shape);
/* Frees the former pool if the card is done with it, and returns whether only one is left. */
bool msgr_link_finish_resize(struct msgr_link *link);
/* Counts the bytes of the stream, both ways, for as long as the link exists. */
const uint64_t *msgr_link_moved(struct msgr_link *link);

/* iWARP. All but msgr_cm_fd block, though msgr_cm_advance no longer does once it has returned 1. */
int msgr_cm_bind(struct msgr_link *link, const char *address, uint32_t scope, uint8_t tos);
int msgr_cm_listen(struct msgr_link *link, uint64_t cookie); /* returns the port */
int msgr_cm_dial(struct msgr_link *link, const char *address, uint32_t scope, uint16_t port,
		 uint64_t cookie);
int msgr_cm_fd(struct msgr_link *link);
/* Acts on the events that wait. Returns 1 if the link is up, and 0 if it is not yet. */
int msgr_cm_advance(struct msgr_link *link);
/* Makes librdmacm let go of devices that are being removed. */
void msgr_cm_sync(void);

struct iovec;

/*
 * The data path never blocks, and its failures are final. -ESHUTDOWN: the peer closed the link.
 * -ETIMEDOUT: retries ran out. -ECONNRESET: work was flushed, or iWARP's connection broke.
 * -EACCES: its first WRITE, or a window, was refused. -EREMOTEIO: another bad completion.
 * -EPROTO: the peer broke the rules of slots.
 *
 * Sending uses up `parts`, which hold `size` bytes in all.
 */
ssize_t msgr_link_send(struct msgr_link *link, struct iovec *parts, size_t size);

struct msgr_room {
	void *start;
	ssize_t size;
};

/* Where in the ring the next bytes of the stream go. If there is room, commit must come next. */
struct msgr_room msgr_link_reserve(struct msgr_link *link);
int msgr_link_commit(struct msgr_link *link, size_t size);

ssize_t msgr_link_receive(struct msgr_link *link, void *buffer, size_t size);
/* True if there is something to do. If not, the descriptor signals the next completion. */
bool msgr_link_ready_or_arm(struct msgr_link *link, bool to_write);
/* To be called when the descriptor has signalled. */
void msgr_link_woken(struct msgr_link *link);

struct msgr_completion {
	int status;
	uint32_t vendor_error;
	const char *name;
};

/* The completion that failed the link. Its status is 0 if none did. */
struct msgr_completion msgr_link_failure(struct msgr_link *link);

/* A link's domain may be other links' too. Any thread may pin in it, and that blocks. */
struct msgr_domain *msgr_link_domain(struct msgr_link *link);
bool msgr_domain_has_windows(struct msgr_domain *domain);
void msgr_domain_hold(struct msgr_domain *domain);
void msgr_domain_put(struct msgr_domain *domain);
/* In a domain with no windows, the peer can write to a writable pin for as long as it lasts. */
int msgr_pin_create(struct msgr_domain *domain, uintptr_t address, size_t size, bool writable,
		    struct msgr_pin **pin);
/* No loan or unfinished WRITE may use it. After a failure the memory may stay pinned. */
int msgr_pin_free(struct msgr_pin *pin);

/* Bytes of this process, and where they go in another. Both are little-endian. */
struct msgr_run {
	uint64_t address, size;
};

struct msgr_target {
	uint64_t address;
	uint32_t key, size;
};

/*
 * Lending, taking back and writing each go on after the call returns, and take a ticket. Runs that
 * lie outside their pin are -ERANGE.
 *
 * Lending fills in a target for each run. `with_gaps` lets it lend what lies between them too. If
 * it fails, nothing is lent.
 */
int msgr_link_lend(struct msgr_link *link, struct msgr_pin *pin, const struct msgr_run *runs,
		   size_t count, bool with_gaps, struct msgr_target *targets,
		   struct msgr_window **loan);
void msgr_link_take_back(struct msgr_link *link, struct msgr_window *loan);
/* Skips `offset` bytes of the targets. Returns how many bytes the send queue had room for. */
ssize_t msgr_link_write(struct msgr_link *link, struct msgr_pin *pin, const struct msgr_run *runs,
			size_t count, const struct msgr_target *targets, size_t target_count,
			size_t offset);
/* The latest ticket. They finish in order. */
uint64_t msgr_link_ticket(struct msgr_link *link);
/* If not, the link counts as ready to read from when it has, until this is called again. */
bool msgr_link_has_finished(struct msgr_link *link, uint64_t ticket);
/* The error that has failed it, or 0. */
int msgr_link_error(struct msgr_link *link);
