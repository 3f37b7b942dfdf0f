/* The data path: posting, crossing the fabric, and completing. */
#include "standin.h"

#include <sys/uio.h>

enum { STALLED = -1, HIDDEN_POLLS = 3 };

/* `fd` caches the channel's descriptor, and may be NULL. */
static void complete(struct shared_qp *qp, struct entry entry, int *fd)
{
	struct shared_cq *cq = &fabric->cqs[qp->recv_cq];
	bool was_armed;
	int channel;

	entry.wc.qp_num = qp->qpn;
	if (entry.wc.status != IBV_WC_SUCCESS) { /* nothing else is valid, so mislead */
		entry.wc.opcode = entry.is_send ? IBV_WC_RECV : IBV_WC_SEND;
		entry.wc.byte_len = 0xdead;
	}
	lock(&cq->lock);
	require(cq->tail - cq->head < cq->size, "a completion queue has overrun");
	cq->entries[cq->tail % MAX_CQE] = entry;
	cq->tail++;
	was_armed = cq->armed;
	cq->armed = false;
	/* Failures are never held back, or the cause could not be found among the flushes. */
	if (was_armed || entry.wc.status != IBV_WC_SUCCESS)
		cq->announced = cq->tail;
	pthread_mutex_unlock(&cq->lock);
	if (!was_armed)
		return;
	channel = fd && *fd >= 0 ? *fd : open_pipe("channel", qp->card, cq->channel, false);
	require(write(channel, "", 1) == 1, "cannot signal a completion channel: %m");
	if (fd)
		*fd = channel;
	else
		close(channel);
}

static void flush_receives(struct shared_qp *qp)
{
	qp->state = IBV_QPS_ERR;
	for (; qp->rq_head != qp->rq_tail; qp->rq_head++) {
		struct ibv_wc wc = { .wr_id = qp->rq[qp->rq_head % MAX_WR].wr_id,
				     .status = IBV_WC_WR_FLUSH_ERR };

		complete(qp, (struct entry){ .wc = wc }, NULL);
	}
}

static void complete_request(struct qp *qp, int status, enum ibv_wc_opcode opcode)
{
	struct entry entry = { .is_send = true, .retires = qp->run + 1 };

	entry.wc = (struct ibv_wc){ qp->sent[qp->run++ % MAX_WR].wr_id, status, .opcode = opcode };
	complete(qp->shared, entry, &qp->ibv.send_cq->channel->fd);
}

/* Flushed receives come first, to hide the cause from the careless. */
void stop_qp(struct qp *qp, int status)
{
	lock(&fabric->pds[qp->shared->pd].lock);
	flush_receives(qp->shared);
	pthread_mutex_unlock(&fabric->pds[qp->shared->pd].lock);
	for (; qp->run != qp->posted; status = IBV_WC_WR_FLUSH_ERR)
		complete_request(qp, status, 0);
}

/* Whether the newest request waits behind another. */
static bool is_stalled(struct qp *qp)
{
	return qp->posted - qp->run > 1;
}

static struct port *port_of(struct shared_qp *qp)
{
	return &fabric->cards[qp->card].ports[qp->port - 1];
}

static bool is_on_the_air(struct shared_qp *qp)
{
	struct port *port = port_of(qp);
	struct row *row = &port->rows[qp->av.is_global ? qp->av.grh.sgid_index : 0];

	return qp->resets == fabric->cards[qp->card].resets && port->active &&
	       port->wire != WIRE_CUT && port->lid == qp->lid &&
	       !memcmp(row, &qp->source, sizeof(*row));
}

static bool is_aimed_at(struct shared_qp *from, struct shared_qp *to)
{
	if (from->dest_qpn != to->qpn || (port_of(from)->infiniband && from->av.dlid != to->lid))
		return false;
	if (from->av.is_global)
		return !memcmp(from->av.grh.dgid.raw, to->source.gid, sizeof(to->source.gid));
	return !port_of(to)->grh_required && !memcmp(from->source.gid, to->source.gid, 8);
}

static bool can_reach(struct shared_qp *from, struct shared_qp *to, uint32_t size)
{
	uint32_t packet = size < from->mtu ? size : from->mtu;

	return (to->state == IBV_QPS_RTR || to->state == IBV_QPS_RTS) && is_on_the_air(from) &&
	       is_on_the_air(to) && is_aimed_at(from, to) && is_aimed_at(to, from) &&
	       from->source.type == to->source.type && from->source.network == to->source.network &&
	       from->sq_psn == to->rq_psn && !((from->pkey ^ to->pkey) & 0x7fff) &&
	       (from->pkey | to->pkey) & 0x8000 && packet <= port_of(from)->wire_mtu &&
	       packet <= port_of(to)->wire_mtu;
}

/* Returns false if the other process has died. */
static bool copy(struct shared_qp *from, struct shared_qp *to, uint64_t target, struct ibv_sge sge)
{
	struct iovec here = { (void *)sge.addr, sge.length }, there = { (void *)target, sge.length };
	uint64_t start = now_ns(CLOCK_MONOTONIC);

	if (to->owner == self) {
		if (sge.length)
			memcpy(there.iov_base, here.iov_base, sge.length);
	} else if (process_vm_writev(to->owner, &here, 1, &there, 1, 0) != sge.length) {
		/* A process that is exiting loses its memory before its number. */
		require(errno != EPERM, "the fabric's processes must belong to one user");
		return false;
	}
	fabric->cards[from->card].copy_ns += now_ns(CLOCK_MONOTONIC) - start;
	return true;
}

static int refuse(struct shared_qp *qp, enum ibv_event_type type, enum ibv_wc_status status)
{
	struct notice notice = { type, qp->qpn };
	int fd = open_pipe("events", qp->card, qp->context, false);

	qp->state = IBV_QPS_ERR;
	fabric->cards[qp->card].access_errors += status == IBV_WC_REM_ACCESS_ERR;
	require(write(fd, &notice, sizeof(notice)) > 0, "cannot raise an event: %m");
	close(fd);
	return status;
}

/* A card may answer "not ready" although a receive is posted. Each answer costs one try. */
static bool outlasts_rnrs(struct shared_qp *from, struct card *card)
{
	for (uint32_t tries = 0; tries <= from->rnr_retry; tries++) {
		uint32_t left = card->spurious_rnrs;

		while (left && !atomic_compare_exchange_weak(&card->spurious_rnrs, &left, left - 1))
			;
		if (!left)
			return true;
	}
	return false;
}

static int respond(struct qp *qp, struct shared_qp *to, struct ibv_send_wr *wr, struct ibv_sge sge)
{
	struct shared_qp *from = qp->shared;
	struct receive receive;
	uint64_t target;

	if (!can_reach(from, to, sge.length))
		return IBV_WC_RETRY_EXC_ERR;
	if (is_stalled(qp) || port_of(from)->wire == WIRE_SILENT || port_of(to)->wire == WIRE_SILENT)
		return port_of(from)->wire || port_of(to)->wire ? STALLED : IBV_WC_RETRY_EXC_ERR;
	if (from->mtu != to->mtu && sge.length > (from->mtu < to->mtu ? from->mtu : to->mtu))
		return refuse(to, IBV_EVENT_QP_REQ_ERR, IBV_WC_REM_INV_REQ_ERR);

	if (wr->opcode == IBV_WR_RDMA_WRITE) {
		target = write_target(to, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr, sge.length);
		if (!(to->access & IBV_ACCESS_REMOTE_WRITE) || !target)
			return refuse(to, IBV_EVENT_QP_ACCESS_ERR, IBV_WC_REM_ACCESS_ERR);
		if (!copy(from, to, target, sge))
			return IBV_WC_RETRY_EXC_ERR;
		port_of(from)->bytes_written += sge.length;
		return IBV_WC_SUCCESS;
	}

	require(to->rq_head != to->rq_tail, "a SEND found no receive posted");
	if (!outlasts_rnrs(from, &fabric->cards[to->card]))
		return IBV_WC_RNR_RETRY_EXC_ERR;
	receive = to->rq[to->rq_head % MAX_WR];
	require(sge.length <= receive.sge.length, "a SEND is larger than its receive");
	target = in_region(to, receive.sge.lkey, receive.sge.addr, receive.sge.length,
			   IBV_ACCESS_LOCAL_WRITE);
	require(target, "a posted receive is not registered");
	if (!copy(from, to, target, sge))
		return IBV_WC_RETRY_EXC_ERR;
	port_of(from)->bytes_sent += sge.length;
	to->rq_head++;
	complete(to, (struct entry){ .wc = { receive.wr_id, .opcode = IBV_WC_RECV,
					     .byte_len = sge.length } }, &qp->peer_channel);
	return IBV_WC_SUCCESS;
}

static int transmit(struct qp *qp, struct ibv_send_wr *wr, struct ibv_sge sge)
{
	struct shared_qp *to = &fabric->qps[qp->shared->dest_qpn % MAX_QUEUES];
	uint32_t pd = to->pd;
	int status = IBV_WC_RETRY_EXC_ERR;

	if (!to->qpn)
		return status;
	lock_as(&fabric->cards[qp->shared->card], &fabric->pds[pd].lock);
	if (to->pd == pd)
		status = respond(qp, to, wr, sge);
	pthread_mutex_unlock(&fabric->pds[pd].lock);
	return status;
}

static struct fingerprint fingerprint(const uint8_t *address, uint32_t size)
{
	struct fingerprint print = { .address = address, .size = size };

	if (size >= sizeof(print.first)) {
		memcpy(print.first, address, sizeof(print.first));
		memcpy(print.last, address + size - sizeof(print.last), sizeof(print.last));
	}
	return print;
}

static int run(struct qp *qp, struct ibv_send_wr *wr, struct ibv_sge sge)
{
	if (qp->shared->state == IBV_QPS_ERR)
		return IBV_WC_WR_FLUSH_ERR;
	if (wr->opcode == IBV_WR_SEND || wr->opcode == IBV_WR_RDMA_WRITE)
		return transmit(qp, wr, sge);
	if (is_stalled(qp))
		return STALLED;
	if (wr->opcode == IBV_WR_BIND_MW)
		return bind_window(qp, wr);
	return invalidate_window(qp, wr->invalidate_rkey);
}

static enum ibv_wc_opcode check_opcode(struct ibv_send_wr *wr)
{
	switch (wr->opcode) {
	case IBV_WR_SEND:
		return IBV_WC_SEND;
	case IBV_WR_RDMA_WRITE:
		return IBV_WC_RDMA_WRITE;
	case IBV_WR_BIND_MW:
		require(!wr->num_sge, "a bind has no pieces");
		return IBV_WC_BIND_MW;
	case IBV_WR_LOCAL_INV:
		require(!wr->num_sge, "LOCAL_INV has no pieces");
		require(wr->send_flags & IBV_SEND_FENCE, "LOCAL_INV may overtake without a fence");
		return IBV_WC_LOCAL_INV;
	default:
		violation("opcode %d is not portable", wr->opcode);
	}
}

static void post_one(struct qp *qp, struct ibv_send_wr *wr)
{
	struct ibv_sge sge = wr->num_sge ? wr->sg_list[0] : (struct ibv_sge){ 0 };
	bool is_inline = wr->send_flags & IBV_SEND_INLINE;
	enum ibv_wc_opcode opcode = check_opcode(wr);
	struct request request = { .wr_id = wr->wr_id };
	int status;

	require(qp->ibv.state == IBV_QPS_RTS, "a send was posted before RTS");
	require(wr->num_sge <= 1 && (!wr->num_sge || sge.length), "a bad list of pieces");
	require(qp->posted - qp->retired < qp->cap.max_send_wr, "the send queue has overflowed");
	require(sge.length <= (is_inline ? qp->cap.max_inline_data : MAX_MESSAGE), "too long");
	if (sge.length && !is_inline) {
		sge.addr = in_region(qp->shared, sge.lkey, sge.addr, sge.length, 0);
		require(sge.addr, "a send's buffer is not registered");
		if (opcode == IBV_WC_SEND)
			request.print = fingerprint((void *)sge.addr, sge.length);
		else
			request.source = sge.lkey;
	}
	qp->sent[qp->posted % MAX_WR] = request;
	qp->posted++;
	if (is_dead((struct context *)qp->ibv.context))
		return; /* the doorbell is a dummy page */

	status = run(qp, wr, sge);
	if (status == STALLED)
		return;
	if (status)
		stop_qp(qp, status);
	else if (qp->signal_all || wr->send_flags & IBV_SEND_SIGNALED)
		complete_request(qp, status, opcode);
	else
		qp->run++;
}

int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	context_of(qp->context);
	require(bad, "nowhere to put the bad request");
	for (; wr; wr = wr->next) {
		*bad = wr;
		if (wr->opcode == IBV_WR_BIND_MW && context_of(qp->context)->card->bind_fails == EINVAL)
			return EINVAL;
		post_one((struct qp *)qp, wr);
	}
	return 0;
}

int post_recv(struct ibv_qp *ibv, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	struct qp *qp = (struct qp *)ibv;
	struct shared_qp *shared = qp->shared;

	context_of(ibv->context);
	require(bad && ibv->state != IBV_QPS_RESET, "a receive was posted before INIT");
	for (; wr; wr = wr->next) {
		uint64_t address = wr->num_sge != 1 ? 0 :
			in_region(shared, wr->sg_list->lkey, wr->sg_list->addr, wr->sg_list->length,
				  IBV_ACCESS_LOCAL_WRITE);

		require(qp->receives++ < qp->cap.max_recv_wr, "the receive queue has overflowed");
		require(address, "a receive's buffer is not registered for writing");
		/* The card owns it now: whoever still reads it must not find the old bytes. */
		memset((void *)address, 0xa5, wr->sg_list->length < 64 ? wr->sg_list->length : 64);
		shared->rq[shared->rq_tail % MAX_WR] = (struct receive){ wr->wr_id, *wr->sg_list };
		shared->rq_tail++;
	}
	return 0;
}

static void retire(struct qp *qp, uint32_t count)
{
	for (; qp->retired != count; qp->retired++) {
		struct fingerprint *old = &qp->sent[qp->retired % MAX_WR].print;
		struct fingerprint now = fingerprint(old->address, old->size);

		require(!memcmp(old->first, now.first, sizeof(now.first)) &&
			!memcmp(old->last, now.last, sizeof(now.last)),
			"a buffer was reused before its send had completed");
	}
}

int poll_cq(struct ibv_cq *ibv, int room, struct ibv_wc *wc)
{
	struct context *context = context_of(ibv->context);
	struct cq *cq = (struct cq *)ibv;
	struct shared_cq *shared = cq->shared;
	uint32_t end = shared->tail;
	int count = 0;

	if (shared->head == end || is_dead(context))
		return 0;
	/* A completion that raised no event is held back, to land just before the next arming. */
	if (context->card->late_completions && ++cq->hidden_polls % (HIDDEN_POLLS + 1))
		end = shared->announced;
	for (; count < room && (int32_t)(end - shared->head) > 0; shared->head++) {
		struct entry *entry = &shared->entries[shared->head % MAX_CQE];

		if (entry->is_send)
			retire(cq->qp, entry->retires);
		else
			cq->qp->receives--;
		wc[count++] = entry->wc;
	}
	return count;
}

int req_notify_cq(struct ibv_cq *ibv, int solicited_only)
{
	struct shared_cq *cq = ((struct cq *)ibv)->shared;

	context_of(ibv->context);
	require(!solicited_only, "a failed send may not wake a solicited-only queue");
	lock(&cq->lock);
	cq->announced = cq->tail;
	cq->armed = true;
	pthread_mutex_unlock(&cq->lock);
	return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **result, void **cq_context)
{
	struct cq *cq = ((struct channel *)channel)->cq;
	char byte;

	if (is_dead(context_of(channel->context))) {
		errno = EIO;
		return -1;
	}
	if (read(channel->fd, &byte, 1) != 1)
		return -1;
	cq->unacked++;
	*result = &cq->ibv;
	*cq_context = cq->ibv.cq_context;
	return 0;
}

void ibv_ack_cq_events(struct ibv_cq *ibv, unsigned int count)
{
	struct cq *cq = (struct cq *)ibv;

	require(count <= cq->unacked, "an event was acknowledged twice");
	cq->unacked -= count;
}
