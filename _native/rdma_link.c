/*
 * Making, connecting and freeing links. The data path is in rdma_stream.c.
 *
 * - A link shares its device, and perhaps its protection domain: see rdma_memory.c.
 * - Its completion queue has room for every request that can be outstanding, signalled or not,
 *   so it cannot overrun even when all are flushed.
 * - Teardown waits for no completion: a device that has been reset sends none.
 */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "rdma_private.h"

enum {
	/*
	 * 0.27 s, which is ConnectX's floor. A card may take four times as long, and even then
	 * resends a lost packet before its rail stalls: see `patience` in transports/traits.py.
	 */
	ACK_TIMEOUT = 16,
	/* Soft-RoCE keeps to its 0.54 s, and its peer needs a processor in order to answer. */
	RXE_ACK_TIMEOUT = 17,
	RXE_VENDOR_ID = 0xffffff,
	/* For both counts, 7 may mean for ever. */
	RETRY_COUNT = 6,
	/* Credits rule out "receiver not ready", but a card may still say it now and then. */
	RNR_RETRY = 6,
	RNR_TIMER = 12,
	HOP_LIMIT = 64,
};

/* No device reports its limit. These suit mlx5, irdma and bnxt_re, siw, and X722. */
static const uint32_t inline_sizes[] = { 220, 96, 64, 48, 0 };

static int create_pool(struct msgr_link *link)
{
	return msgr_pool_create(link, link->config.pool, &link->pool);
}

static int join_domain(struct msgr_link *link)
{
	return msgr_domain_get(link->device, link->config.relaxed_ordering, &link->domain);
}

static int create_channel(struct msgr_link *link)
{
	link->channel = msgr_ibv.create_comp_channel(link->device->context);
	return link->channel ? msgr_set_nonblocking(link->channel->fd) : msgr_errno();
}

static int create_cq(struct msgr_link *link)
{
	int size = MSGR_SEND_DEPTH + link->config.slots;
	int vectors = link->device->context->num_comp_vectors;

	if (size > link->device->attr.max_cqe)
		return -ENOSPC;
	link->cq = msgr_ibv.create_cq(link->device->context, size, (void *)link->config.id,
				      link->channel, vectors ? link->device->next_vector++ % vectors : 0);
	if (!link->cq)
		return msgr_errno();
	return link->cq->cqe < size ? -ENOSPC : 0;
}

static int create_qp(struct msgr_link *link)
{
	for (size_t i = 0; i < ARRAY_SIZE(inline_sizes); i++) {
		struct ibv_qp_init_attr attr = {
			.qp_context = (void *)link->config.id,
			.send_cq = link->cq,
			.recv_cq = link->cq,
			.qp_type = IBV_QPT_RC,
			.cap = {
				.max_send_wr = MSGR_SEND_DEPTH,
				.max_recv_wr = link->config.slots,
				.max_send_sge = 1,
				.max_recv_sge = 1,
				.max_inline_data = inline_sizes[i],
			},
		};

		link->qp = msgr_ibv.create_qp(link->domain->pd, &attr);
		if (link->qp) {
			link->max_inline = MIN(attr.cap.max_inline_data, inline_sizes[i]);
			return 0;
		}
	}
	return msgr_errno();
}

static int enter_init(struct msgr_link *link)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT,
		.port_num = link->config.port,
		.pkey_index = link->config.pkey_index,
		.qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
	};
	int mask = IBV_QP_STATE | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;

	return -msgr_ibv.modify_qp(link->qp, &attr, link->iwarp ? mask : mask | IBV_QP_PKEY_INDEX);
}

static const struct {
	const char *verb;
	int (*run)(struct msgr_link *link);
} steps[] = {
	{ "ibv_alloc_pd", join_domain },
	{ "ibv_reg_mr", create_pool },
	{ "ibv_create_comp_channel", create_channel },
	{ "ibv_create_cq", create_cq },
	{ "ibv_create_qp", create_qp },
	{ "ibv_modify_qp", enter_init },
	{ "ibv_post_recv", msgr_link_post_receives },
};

int msgr_link_create(struct msgr_device *device, const struct msgr_link_config *config,
		     struct msgr_link **result, const char **step)
{
	struct msgr_link *link;

	*step = "msgr_link_create";
	if (config->slots < MSGR_MIN_SLOTS || config->slots > MSGR_MAX_SLOTS)
		return -EINVAL;
	link = calloc(1, sizeof(*link));
	if (!link)
		return -ENOMEM;
	device->references++;
	link->device = device;
	link->ops = &device->context->ops;
	link->iwarp = msgr_is_iwarp(device);
	link->config = *config;
	link->generation = msgr_generation;
	for (; link->spent_count < config->slots; link->spent_count++)
		link->spent[link->spent_count] = link->spent_count;

	for (size_t i = 0; i < ARRAY_SIZE(steps); i++) {
		int error;

		errno = 0;
		error = steps[i].run(link);
		if (error) {
			*step = steps[i].verb;
			msgr_link_free(link);
			return error;
		}
	}
	*result = link;
	return 0;
}

uint32_t msgr_link_qpn(struct msgr_link *link)
{
	return link->qp->qp_num;
}

int msgr_link_fd(struct msgr_link *link)
{
	return link->channel->fd;
}

struct msgr_domain *msgr_link_domain(struct msgr_link *link)
{
	return link->domain;
}

int msgr_link_set_peer(struct msgr_link *link, uint32_t slots, uint32_t slot_size)
{
	if (slots < MSGR_MIN_SLOTS || slots > MSGR_MAX_SLOTS || !msgr_is_slot_size(slot_size))
		return -EINVAL;
	link->peer_slot_size = slot_size;
	link->credits = link->peer_credits = slots - MSGR_RESERVED_SLOTS;
	return 0;
}

int msgr_link_connect(struct msgr_link *link, const struct msgr_path *path)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_RTR,
		.path_mtu = IBV_MTU_256,
		.dest_qp_num = path->qpn,
		.rq_psn = path->receive_psn,
		.sq_psn = path->send_psn,
		.min_rnr_timer = RNR_TIMER,
		.timeout = link->device->attr.vendor_id == RXE_VENDOR_ID ? RXE_ACK_TIMEOUT :
									   ACK_TIMEOUT,
		.retry_cnt = RETRY_COUNT,
		.rnr_retry = RNR_RETRY,
		.ah_attr = {
			.dlid = path->lid,
			.sl = path->sl,
			.port_num = link->config.port,
			.is_global = path->with_grh,
			.grh = {
				.sgid_index = path->gid_index,
				.flow_label = path->flow_label,
				.hop_limit = HOP_LIMIT,
				.traffic_class = path->traffic_class,
			},
		},
	};
	int error;

	for (uint32_t mtu = path->mtu; mtu > 256; mtu /= 2)
		attr.path_mtu++;
	memcpy(attr.ah_attr.grh.dgid.raw, path->gid, sizeof(path->gid));
	error = msgr_ibv.modify_qp(link->qp, &attr,
				   IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
				   IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
	if (error)
		return -error;
	attr.qp_state = IBV_QPS_RTS;
	error = msgr_ibv.modify_qp(link->qp, &attr,
				   IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC |
				   IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT);
	link->may_send = !error && link->config.dialler;
	return -error;
}

/* Says goodbye, and has the card drop whatever is outstanding. */
static int stop(struct msgr_link *link)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_ERR };

	msgr_link_say_goodbye(link);
	msgr_link_fail(link, -ECONNRESET);
	return msgr_unless_gone(msgr_ibv.modify_qp(link->qp, &attr, IBV_QP_STATE));
}

int msgr_link_withdraw(struct msgr_link *link)
{
	int error = 0;

	if (link->generation == msgr_generation && (link->loans || link->finished < link->issued)) {
		error = stop(link);
		msgr_link_free_windows(link, false);
	}
	return error;
}

void msgr_link_free(struct msgr_link *link)
{
	if (link->generation != msgr_generation)
		return;
	if (link->qp) {
		stop(link);
		msgr_link_free_windows(link, true);
		/* The connection holds a reference to the queue pair, for which siw would wait. */
		if (link->cm)
			msgr_cm_free(link->cm);
		msgr_ibv.destroy_qp(link->qp);
	}
	msgr_pool_free(&link->pool);
	msgr_pool_free(&link->spare);
	if (link->cq)
		msgr_ibv.destroy_cq(link->cq);
	/* After EIO the library still counts the queue as a user of the channel, and refuses. */
	if (link->channel && msgr_ibv.destroy_comp_channel(link->channel))
		close(link->channel->fd);
	if (link->domain)
		msgr_domain_put(link->domain);
	msgr_device_put(link->device);
	free(link->windows);
	free(link);
}
