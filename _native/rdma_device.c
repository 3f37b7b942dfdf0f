/* Devices: opening them, reading their tables, and their asynchronous events. */
#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "rdma_private.h"

enum { SIW_VENDOR_ID = 0x626d74 };

int msgr_device_names(struct msgr_name *names, int room)
{
	int count;
	struct ibv_device **list = msgr_ibv.get_device_list(&count);

	if (!list)
		return msgr_errno();
	for (int i = 0; i < MIN(count, room); i++)
		memcpy(names[i].text, list[i]->name, sizeof(names[i].text));
	msgr_ibv.free_device_list(list);
	return count;
}

static int open_context(const char *name, struct ibv_context **context)
{
	struct ibv_device **list = msgr_ibv.get_device_list(NULL);
	int error = -ENODEV;

	if (!list)
		return -ENODEV;
	for (struct ibv_device **device = list; *device; device++) {
		if (strcmp((*device)->name, name))
			continue;
		errno = 0;
		*context = msgr_ibv.open_device(*device);
		error = *context ? 0 : msgr_errno();
		break;
	}
	msgr_ibv.free_device_list(list);
	return error;
}

/* So that processes do not share one interrupt. In containers, their pids may all be the same. */
static unsigned int first_vector(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_nsec / 1000;
}

int msgr_device_open(const char *name, struct msgr_device **result)
{
	struct msgr_device *device = calloc(1, sizeof(*device));
	int error;

	if (!device)
		return -ENOMEM;
	error = open_context(name, &device->context);
	if (error)
		goto free_device;
	error = -msgr_ibv.query_device(device->context, &device->attr);
	if (error)
		goto close_context;
	error = msgr_set_nonblocking(device->context->async_fd);
	if (error)
		goto close_context;
	pthread_mutex_init(&device->lock, NULL);
	device->references = 1;
	device->generation = msgr_generation;
	device->next_vector = first_vector();
	*result = device;
	return 0;

close_context:
	msgr_ibv.close_device(device->context);
free_device:
	free(device);
	return error;
}

void msgr_device_put(struct msgr_device *device)
{
	if (device->generation != msgr_generation || --device->references)
		return;
	msgr_ibv.close_device(device->context);
	free(device);
}

/* By identity, since another device may have taken the name. */
int msgr_device_is_listed(struct msgr_device *device)
{
	struct ibv_device **list = msgr_ibv.get_device_list(NULL);
	bool listed = false;

	if (!list)
		return msgr_errno();
	for (struct ibv_device **entry = list; *entry; entry++)
		listed |= *entry == device->context->device;
	msgr_ibv.free_device_list(list);
	return listed;
}

int msgr_device_ports(struct msgr_device *device)
{
	return device->attr.phys_port_cnt;
}

int msgr_device_fd(struct msgr_device *device)
{
	return device->context->async_fd;
}

int msgr_device_port(struct msgr_device *device, uint8_t number, struct msgr_port *port)
{
	int transport = device->context->device->transport_type;
	struct ibv_port_attr attr = { 0 };
	int error;

	/* usNIC and EFA have no reliable connections. */
	if (transport != IBV_TRANSPORT_IB && transport != IBV_TRANSPORT_IWARP)
		return -EOPNOTSUPP;
	error = msgr_ibv.query_port(device->context, number, &attr);
	if (error)
		return -error;
	*port = (struct msgr_port){
		.iwarp = transport == IBV_TRANSPORT_IWARP,
		.siw = device->attr.vendor_id == SIW_VENDOR_ID,
		.ethernet = attr.link_layer == IBV_LINK_LAYER_ETHERNET,
		.active = attr.state == IBV_PORT_ACTIVE,
		.grh_required = attr.flags & IBV_QPF_GRH_REQUIRED,
		.lid = attr.lid,
		.mtu = 128u << attr.active_mtu,
		.max_message = attr.max_msg_sz,
		.gid_rows = attr.gid_tbl_len,
		.pkeys = attr.pkey_tbl_len,
	};
	return 0;
}

static enum msgr_gid_type gid_type(uint32_t type)
{
	switch (type) {
	case IBV_GID_TYPE_ROCE_V1:
		return MSGR_GID_ROCE1;
	case IBV_GID_TYPE_ROCE_V2:
		return MSGR_GID_ROCE2;
	default:
		return MSGR_GID_IB;
	}
}

/* The rows in use, of all ports. `room` must be the sum of their tables' lengths. */
int msgr_device_gids(struct msgr_device *device, struct msgr_gid *gids, int room)
{
	struct ibv_gid_entry *entries = calloc(room, sizeof(*entries));
	int count;

	if (!entries)
		return -ENOMEM;
	count = msgr_ibv.query_gid_table(device->context, entries, room, 0, sizeof(*entries));
	for (int i = 0; i < count; i++) {
		memcpy(gids[i].raw, entries[i].gid.raw, sizeof(gids[i].raw));
		gids[i].port = entries[i].port_num;
		gids[i].index = entries[i].gid_index;
		gids[i].ifindex = entries[i].ndev_ifindex;
		gids[i].type = gid_type(entries[i].gid_type);
	}
	free(entries);
	return count;
}

int msgr_device_pkey(struct msgr_device *device, uint8_t port, int index)
{
	uint16_t pkey;

	return msgr_ibv.query_pkey(device->context, port, index, &pkey) ? msgr_errno() :
									  ntohs(pkey);
}

int msgr_device_event(struct msgr_device *device, struct msgr_event *event)
{
	bool iwarp = msgr_is_iwarp(device);
	struct ibv_async_event raw;

	if (device->generation != msgr_generation)
		return -ECHILD;
	if (msgr_ibv.get_async_event(device->context, &raw))
		return msgr_errno();

	/* Its queue cannot be destroyed, by any thread, until the event is acknowledged. */
	*event = (struct msgr_event){ .name = msgr_ibv.event_type_str(raw.event_type) };
	switch (raw.event_type) {
	case IBV_EVENT_CQ_ERR:
		event->kind = MSGR_EVENT_LINK;
		event->subject = (uintptr_t)raw.element.cq->cq_context;
		break;
	case IBV_EVENT_QP_FATAL:
		/* siw raises it for a send whose TCP connection breaks under it. */
		event->kind = iwarp ? MSGR_EVENT_LINK_RESET : MSGR_EVENT_LINK;
		event->subject = (uintptr_t)raw.element.qp->qp_context;
		break;
	case IBV_EVENT_QP_REQ_ERR:
	case IBV_EVENT_QP_ACCESS_ERR:
		event->kind = MSGR_EVENT_LINK;
		event->subject = (uintptr_t)raw.element.qp->qp_context;
		break;
	case IBV_EVENT_PORT_ERR:
		event->kind = MSGR_EVENT_PORT_DOWN;
		event->subject = raw.element.port_num;
		break;
	case IBV_EVENT_PORT_ACTIVE:
	case IBV_EVENT_LID_CHANGE:
	case IBV_EVENT_PKEY_CHANGE:
	case IBV_EVENT_SM_CHANGE:
	case IBV_EVENT_CLIENT_REREGISTER:
	case IBV_EVENT_GID_CHANGE:
		event->kind = MSGR_EVENT_PORT;
		event->subject = raw.element.port_num;
		break;
	case IBV_EVENT_DEVICE_FATAL:
		event->kind = MSGR_EVENT_FATAL;
		break;
	}
	msgr_ibv.ack_async_event(&raw);
	return 0;
}
