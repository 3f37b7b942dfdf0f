/*
 * iWARP connections, which only rdma_cm can make.
 *
 * The queue pair is made on our own context like any other, and rdma_cm is told only its number.
 * But librdmacm opens contexts too, and never closes one of its own accord, while the removal of
 * a device may wait for just that. So it is loaded only while a link needs it. Meanwhile
 * msgr_cm_sync makes it drop devices that are gone, and once it is unloaded we close the rest.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <endian.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "rdma_private.h"

#define LIBRARY "librdmacm.so.1"

enum { RESOLVE_MS = 2000, BACKLOG = 4 };

struct msgr_cm {
	struct rdma_event_channel *channel;
	struct rdma_cm_id *id, *listener;
	uint64_t cookie; /* big-endian. It tells our dialler from strays */
	bool established;
};

union address {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
};

static struct {
	struct rdma_event_channel *(*create_event_channel)(void);
	void (*destroy_event_channel)(struct rdma_event_channel *channel);
	int (*create_id)(struct rdma_event_channel *channel, struct rdma_cm_id **id, void *context,
			 int port_space);
	int (*destroy_id)(struct rdma_cm_id *id);
	int (*set_option)(struct rdma_cm_id *id, int level, int name, void *value, size_t size);
	int (*bind_addr)(struct rdma_cm_id *id, struct sockaddr *address);
	int (*listen)(struct rdma_cm_id *id, int backlog);
	uint16_t (*get_src_port)(struct rdma_cm_id *id);
	int (*resolve_addr)(struct rdma_cm_id *id, struct sockaddr *from, struct sockaddr *to, int ms);
	int (*resolve_route)(struct rdma_cm_id *id, int ms);
	int (*connect)(struct rdma_cm_id *id, struct rdma_conn_param *param);
	int (*accept)(struct rdma_cm_id *id, struct rdma_conn_param *param);
	int (*reject)(struct rdma_cm_id *id, const void *data, uint8_t size);
	int (*get_cm_event)(struct rdma_event_channel *channel, struct rdma_cm_event **event);
	int (*ack_cm_event)(struct rdma_cm_event *event);
	struct ibv_context **(*get_devices)(int *count);
	void (*free_devices)(struct ibv_context **list);
} rdma;

#define CALL(name) { "rdma_" #name, "RDMACM_1.0", &rdma.name }

static const struct msgr_symbol calls[] = {
	CALL(create_event_channel), CALL(destroy_event_channel), CALL(create_id), CALL(destroy_id),
	CALL(set_option), CALL(bind_addr), CALL(listen), CALL(get_src_port), CALL(resolve_addr),
	CALL(resolve_route), CALL(connect), CALL(accept), CALL(reject), CALL(get_cm_event),
	CALL(ack_cm_event), CALL(get_devices), CALL(free_devices),
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *library;
static unsigned int users;
static struct ibv_context **held; /* what the library has open, ending in NULL */

static void take_lock(void)
{
	pthread_mutex_lock(&lock);
}

static void drop_lock(void)
{
	pthread_mutex_unlock(&lock);
}

static void guard_forks(void)
{
	pthread_atfork(take_lock, drop_lock, drop_lock);
}

/* With no device left the library fails before it closes anything, and `held` stays true. */
static void sync_locked(void)
{
	int count;
	struct ibv_context **list = rdma.get_devices(&count);

	if (!list)
		return;
	free(held);
	held = calloc(count + 1, sizeof(*held));
	if (held)
		memcpy(held, list, count * sizeof(*held));
	rdma.free_devices(list);
}

void msgr_cm_sync(void)
{
	take_lock();
	if (users)
		sync_locked();
	drop_lock();
}

static int get_library(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	int error = 0;

	pthread_once(&once, guard_forks);
	take_lock();
	if (!users) {
		library = dlopen(LIBRARY, RTLD_NOW);
		if (!library || msgr_resolve(library, calls, ARRAY_SIZE(calls)))
			error = -ELIBACC;
		if (error && library)
			dlclose(library);
	}
	if (!error) {
		users++;
		sync_locked();
	}
	drop_lock();
	return error;
}

static void unload_locked(void)
{
	sync_locked();
	dlclose(library);
	/* If the program uses the library too, it is still here and the contexts are still its. */
	library = dlopen(LIBRARY, RTLD_NOW | RTLD_NOLOAD);
	if (library)
		dlclose(library);
	else
		for (struct ibv_context **context = held; context && *context; context++)
			msgr_ibv.close_device(*context);
	free(held);
	held = NULL;
}

static void put_library(void)
{
	take_lock();
	if (!--users)
		unload_locked();
	drop_lock();
}

static int parse(const char *text, uint32_t scope, uint16_t port, union address *address)
{
	address->v4 = (struct sockaddr_in){ .sin_family = AF_INET, .sin_port = htons(port) };
	if (inet_pton(AF_INET, text, &address->v4.sin_addr) == 1)
		return 0;
	address->v6 = (struct sockaddr_in6){ .sin6_family = AF_INET6, .sin6_port = htons(port) };
	if (inet_pton(AF_INET6, text, &address->v6.sin6_addr) != 1)
		return -EINVAL;
	if (IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr))
		address->v6.sin6_scope_id = scope;
	return 0;
}

int msgr_cm_bind(struct msgr_link *link, const char *text, uint32_t scope, uint8_t tos)
{
	union address address;
	struct msgr_cm *cm;
	int error = parse(text, scope, 0, &address) ?: get_library();

	if (error)
		return error;
	cm = link->cm = calloc(1, sizeof(*cm));
	if (!cm) {
		put_library();
		return -ENOMEM;
	}
	cm->channel = rdma.create_event_channel();
	if (!cm->channel) /* which says ENODEV for a missing node */
		return errno == ENODEV ? -ENOENT : msgr_errno();
	if (msgr_set_nonblocking(cm->channel->fd) ||
	    rdma.create_id(cm->channel, &cm->id, NULL, RDMA_PS_TCP) ||
	    rdma.set_option(cm->id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, sizeof(tos)) ||
	    rdma.bind_addr(cm->id, &address.any))
		return msgr_errno();
	/* It cannot be told a device: it takes the first that has the address. */
	if (!cm->id->verbs || cm->id->verbs->device != link->device->context->device)
		return -EXDEV;
	return 0;
}

int msgr_cm_listen(struct msgr_link *link, uint64_t cookie)
{
	struct msgr_cm *cm = link->cm;

	cm->cookie = htobe64(cookie);
	cm->listener = cm->id;
	cm->id = NULL;
	if (rdma.listen(cm->listener, BACKLOG))
		return msgr_errno();
	return ntohs(rdma.get_src_port(cm->listener));
}

int msgr_cm_dial(struct msgr_link *link, const char *text, uint32_t scope, uint16_t port,
		 uint64_t cookie)
{
	union address address;
	int error = parse(text, scope, port, &address);

	if (error)
		return error;
	link->cm->cookie = htobe64(cookie);
	return rdma.resolve_addr(link->cm->id, NULL, &address.any, RESOLVE_MS) ? msgr_errno() : 0;
}

int msgr_cm_fd(struct msgr_link *link)
{
	return link->cm->channel->fd;
}

static bool is_our_dialler(struct msgr_cm *cm, const struct rdma_conn_param *param)
{
	return !cm->id && param->private_data && param->private_data_len >= sizeof(cm->cookie) &&
	       !memcmp(param->private_data, &cm->cookie, sizeof(cm->cookie));
}

static int on_event(struct msgr_link *link, const struct rdma_cm_event *event, bool expected)
{
	struct msgr_cm *cm = link->cm;
	struct rdma_conn_param param = {
		.private_data = &cm->cookie,
		.private_data_len = sizeof(cm->cookie),
		.responder_resources = 1,
		.initiator_depth = 1,
		.qp_num = link->qp->qp_num,
	};

	switch (event->event) {
	case RDMA_CM_EVENT_ADDR_RESOLVED:
		return rdma.resolve_route(cm->id, RESOLVE_MS) ? msgr_errno() : 0;
	case RDMA_CM_EVENT_ROUTE_RESOLVED:
		return rdma.connect(cm->id, &param) ? msgr_errno() : 0;
	case RDMA_CM_EVENT_CONNECT_REQUEST:
		if (!expected) {
			rdma.reject(event->id, NULL, 0);
			rdma.destroy_id(event->id);
			return 0;
		}
		cm->id = event->id;
		rdma.destroy_id(cm->listener);
		cm->listener = NULL;
		return rdma.accept(cm->id, &param) ? msgr_errno() : 0;
	case RDMA_CM_EVENT_ESTABLISHED:
		cm->established = true;
		link->may_send |= link->config.dialler;
		return 0;
	case RDMA_CM_EVENT_ADDR_ERROR:
	case RDMA_CM_EVENT_ROUTE_ERROR:
	case RDMA_CM_EVENT_CONNECT_ERROR:
	case RDMA_CM_EVENT_UNREACHABLE:
	case RDMA_CM_EVENT_REJECTED:
		return event->status < 0 ? event->status : -ECONNREFUSED;
	case RDMA_CM_EVENT_DISCONNECTED:
		return -ESHUTDOWN;
	case RDMA_CM_EVENT_DEVICE_REMOVAL:
		return -ENODEV;
	case RDMA_CM_EVENT_ADDR_CHANGE:
		return -EADDRNOTAVAIL;
	default:
		return 0;
	}
}

int msgr_cm_advance(struct msgr_link *link)
{
	struct rdma_cm_event *event, copy;
	int error = 0;

	if (link->generation != msgr_generation)
		return -ECHILD;
	while (!error && !rdma.get_cm_event(link->cm->channel, &event)) {
		bool expected = event->event == RDMA_CM_EVENT_CONNECT_REQUEST &&
				is_our_dialler(link->cm, &event->param.conn);

		/* Destroying an id waits until its events are acknowledged, so that comes first. */
		copy = *event;
		rdma.ack_cm_event(event);
		error = on_event(link, &copy, expected);
	}
	if (!error && errno != EAGAIN && errno != EINTR)
		error = msgr_errno();
	if (!error)
		return link->cm->established;
	/* What arrived before the end can still be read. */
	if (link->cm->established)
		msgr_link_ready_or_arm(link, false);
	msgr_link_fail(link, error);
	return error;
}

void msgr_cm_free(struct msgr_cm *cm)
{
	if (cm->id)
		rdma.destroy_id(cm->id);
	if (cm->listener)
		rdma.destroy_id(cm->listener);
	if (cm->channel)
		rdma.destroy_event_channel(cm->channel);
	free(cm);
	put_library();
}
