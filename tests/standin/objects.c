/* Making, changing and destroying channels and queues, and what all objects share. */
#include "standin.h"

#include <signal.h>

enum { RING_BYTES = 16384 /* hardware charges its rings to the limit too */ };

/* Takes a free object of a table, or failing that one whose owner has died. */
int claim(void *table, size_t size, int count, int first)
{
	for (int pass = 0; pass < 2; pass++) {
		for (int n = 0; n < count; n++) {
			int i = (first + n) % count;
			_Atomic pid_t *owner = (void *)((char *)table + i * size);
			pid_t old = *owner;

			if ((!old || (pass && kill(old, 0) && errno == ESRCH)) &&
			    atomic_compare_exchange_strong(owner, &old, self))
				return i;
		}
	}
	violation("the fabric has run out of objects");
}

/* A lock outlives its object, since a sender may be about to take it. */
void make_lock(pthread_mutex_t *mutex, bool *made)
{
	pthread_mutexattr_t attr;

	if (*made)
		return;
	pthread_mutexattr_init(&attr);
	pthread_mutexattr_setpshared(&attr, PTHREAD_PROCESS_SHARED);
	pthread_mutexattr_setrobust(&attr, PTHREAD_MUTEX_ROBUST);
	pthread_mutex_init(mutex, &attr);
	*made = true;
}

void *make(struct context *context, size_t size)
{
	context->objects++;
	context->card->objects++;
	return calloc(1, size);
}

/* Returns what a destroying verb does. */
int unmake(struct context *context, void *object)
{
	context->objects--;
	context->card->objects--;
	free(object);
	return is_dead(context) ? EIO : 0;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *ibv)
{
	struct context *context = context_of(ibv);
	uint32_t serial = ++fabric->serial;
	struct channel *channel;
	int fd;

	if (is_dead(context))
		return fail(EIO);
	fd = open_pipe("channel", context->card - fabric->cards, serial, true);
	if (fd < 0)
		return NULL;
	channel = make(context, sizeof(*channel));
	*channel = (struct channel){ .ibv = { ibv, fd, 0 }, .serial = serial };
	return &channel->ibv;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *ibv)
{
	struct context *context = context_of(ibv->context);
	struct channel *channel = (struct channel *)ibv;

	require(!channel->cq, "a completion channel was destroyed while in use");
	remove_pipe("channel", context->card - fabric->cards, channel->serial);
	if (ibv->refcnt) { /* libibverbs leaks it, descriptor and all, after a queue's EIO */
		context->objects--;
		context->card->objects--;
		return EBUSY;
	}
	close(ibv->fd);
	unmake(context, channel);
	return 0;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *ibv, int size, void *cq_context,
			     struct ibv_comp_channel *ibv_channel, int vector)
{
	struct context *context = context_of(ibv);
	struct channel *channel = (struct channel *)ibv_channel;
	struct cq *cq;
	COMMAND(context->card);

	require(size > 0 && size <= MAX_CQE, "bad arguments for a completion queue");
	require(vector >= 0 && vector < ibv->num_comp_vectors, "there is no vector %d", vector);
	require(channel && !channel->cq, "the stand-in needs a channel for each completion queue");
	if (is_dead(context))
		return fail(EIO);
	cq = channel->cq = make(context, sizeof(*cq));
	cq->ibv = (struct ibv_cq){ ibv, ibv_channel, cq_context, CLAIM(cqs), .cqe = size };
	cq->shared = &fabric->cqs[cq->ibv.handle];
	make_lock(&cq->shared->lock, &cq->shared->has_lock);
	cq->shared->size = size;
	cq->shared->channel = channel->serial;
	cq->shared->armed = false;
	cq->shared->head = cq->shared->announced = cq->shared->tail = 0;
	ibv_channel->refcnt++;
	context->card->vector_mask |= 1u << vector % 32;
	return &cq->ibv;
}

int ibv_destroy_cq(struct ibv_cq *ibv)
{
	struct context *context = context_of(ibv->context);
	struct cq *cq = (struct cq *)ibv;
	COMMAND(context->card);

	require(!cq->qp, "a completion queue was destroyed while in use");
	require(!cq->unacked, "destroying a completion queue would wait for ever on its events");
	((struct channel *)ibv->channel)->cq = NULL;
	if (!is_dead(context))
		ibv->channel->refcnt--;
	cq->shared->owner = 0;
	return unmake(context, cq);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	struct context *context = context_of(pd->context);
	struct cq *cq = (struct cq *)attr->send_cq;
	struct ibv_qp_cap *cap = &attr->cap;
	struct shared_qp *shared;
	struct qp *qp;
	int error, index;
	COMMAND(context->card);

	require(attr->qp_type == IBV_QPT_RC && !attr->srq && attr->recv_cq == &cq->ibv && !cq->qp,
		"the stand-in has only RC queue pairs, each with a completion queue of its own");
	require(cap->max_send_wr + cap->max_recv_wr <= (uint32_t)cq->ibv.cqe,
		"a flush could overrun this completion queue");
	if (is_dead(context))
		return fail(EIO);
	if (context->card->transport == IBV_TRANSPORT_UNSPECIFIED)
		return fail(EOPNOTSUPP);
	if (cap->max_inline_data > context->card->max_inline || cap->max_send_wr > MAX_WR ||
	    cap->max_recv_wr > MAX_WR || cap->max_send_sge > 1 || cap->max_recv_sge > 1)
		return fail(EINVAL);
	if ((error = pin(RING_BYTES)))
		return fail(error);
	index = CLAIM(qps);
	shared = &fabric->qps[index];
	shared->state = IBV_QPS_RESET;
	shared->card = context->card - fabric->cards;
	shared->resets = context->resets;
	shared->context = context->serial;
	shared->pd = pd->handle;
	shared->recv_cq = cq->ibv.handle;
	shared->rq_head = shared->rq_tail = 0;
	shared->qpn = MAX_QUEUES + index; /* reused at once, so only the PSN tells old from new */

	qp = cq->qp = make(context, sizeof(*qp));
	qp->ibv = (struct ibv_qp){ pd->context, attr->qp_context, pd, &cq->ibv, &cq->ibv,
				   .qp_num = shared->qpn, .qp_type = IBV_QPT_RC };
	qp->shared = shared;
	qp->cap = *cap;
	qp->signal_all = attr->sq_sig_all;
	qp->peer_channel = -1;
	((struct pd *)pd)->users++;
	lock(&context->ibv.mutex);
	qp->next = context->qps;
	context->qps = qp;
	pthread_mutex_unlock(&context->ibv.mutex);
	return &qp->ibv;
}

int ibv_destroy_qp(struct ibv_qp *ibv)
{
	struct context *context = context_of(ibv->context);
	struct cq *cq = (struct cq *)ibv->send_cq;
	struct qp *qp = (struct qp *)ibv, **place = &context->qps;
	COMMAND(context->card);

	lock(&context->ibv.mutex);
	while (*place != qp)
		place = &(*place)->next;
	*place = qp->next;
	pthread_mutex_unlock(&context->ibv.mutex);
	for (int ms = 0; context->unacked; ms++) {
		require(ms < 5000, "destroying a queue pair would wait for ever on its events");
		usleep(1000);
	}
	lock(&fabric->pds[ibv->pd->handle].lock);
	qp->shared->qpn = 0;
	qp->shared->state = IBV_QPS_RESET;
	qp->shared->owner = 0;
	pthread_mutex_unlock(&fabric->pds[ibv->pd->handle].lock);
	cq->shared->head = cq->shared->announced = cq->shared->tail; /* its completions vanish */
	cq->qp = NULL;
	if (qp->peer_channel >= 0)
		close(qp->peer_channel);
	pin(-RING_BYTES);
	((struct pd *)ibv->pd)->users--;
	return unmake(context, qp);
}

static bool answers_arp(const struct row *source, const uint8_t *gid)
{
	for (struct card *card = fabric->cards; card < fabric->cards + MAX_DEVICES; card++)
		for (struct port *port = card->ports; port < card->ports + card->port_count; port++)
			for (struct row *row = port->rows; row < port->rows + MAX_GIDS; row++)
				if (row->valid && row->network == source->network &&
				    !memcmp(row->gid, gid, sizeof(row->gid)))
					return true;
	return false;
}

static int enter_rtr(struct shared_qp *qp, struct port *port, const struct ibv_qp_attr *attr)
{
	const struct ibv_ah_attr *av = &attr->ah_attr;

	require(av->port_num == qp->port, "the address names another port");
	require(attr->path_mtu >= IBV_MTU_256 && 128u << attr->path_mtu <= port->mtu,
		"the path's MTU is above the port's");
	require(av->is_global || (port->infiniband && !port->grh_required), "a GRH is required");
	require(!av->is_global || av->grh.hop_limit >= 64, "the hop limit is too low for routers");
	require(!port->infiniband || av->dlid, "InfiniBand needs a LID");
	require(av->sl < 16 && !((attr->rq_psn | attr->dest_qp_num) >> 24), "a field is too wide");
	if (av->grh.sgid_index >= MAX_GIDS)
		return EINVAL;
	qp->source = port->rows[av->is_global ? av->grh.sgid_index : 0];
	if (!qp->source.valid)
		return ENODATA;
	if (!port->infiniband && !answers_arp(&qp->source, av->grh.dgid.raw))
		return ETIMEDOUT;
	qp->av = *av;
	qp->lid = port->lid;
	qp->dest_qpn = attr->dest_qp_num;
	qp->rq_psn = attr->rq_psn;
	port->last_mtu = qp->mtu = 128u << attr->path_mtu;
	port->last_traffic_class = av->grh.traffic_class;
	port->last_sl = av->sl;
	if (av->grh.flow_label)
		port->flow_mask |= 1u << (av->grh.flow_label >> 1) % 32;
	port->last_pkey = qp->pkey;
	port->last_global = av->is_global;
	return 0;
}

int ibv_modify_qp(struct ibv_qp *ibv, struct ibv_qp_attr *attr, int mask)
{
	static const int masks[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		[IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		[IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT |
				IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT,
		[IBV_QPS_ERR] = 0,
	};
	struct context *context = context_of(ibv->context);
	struct shared_qp *qp = ((struct qp *)ibv)->shared;
	struct port *ports = context->card->ports;
	int error = 0;
	COMMAND(context->card);

	if (context->card->transport == IBV_TRANSPORT_IWARP && attr->qp_state == IBV_QPS_INIT)
		mask |= IBV_QP_PKEY_INDEX; /* it has no partitions */
	require(attr->qp_state <= IBV_QPS_ERR && mask == (IBV_QP_STATE | masks[attr->qp_state]),
		"mask %#x is wrong for state %d", mask, attr->qp_state);
	if (is_dead(context))
		return EIO;
	if (attr->qp_state == IBV_QPS_ERR) {
		stop_qp((struct qp *)ibv, IBV_WC_WR_FLUSH_ERR);
		return 0;
	}
	if (qp->state == IBV_QPS_ERR)
		return EINVAL;
	require(attr->qp_state == qp->state + 1, "no way from state %d to %d", qp->state,
		attr->qp_state);
	if (attr->qp_state == IBV_QPS_INIT) {
		require(attr->port_num >= 1 && attr->port_num <= context->card->port_count &&
			attr->pkey_index < MAX_PKEYS, "no such port or P_Key");
		qp->port = attr->port_num;
		qp->pkey = ports[qp->port - 1].pkeys[attr->pkey_index];
		qp->access = attr->qp_access_flags;
	} else if (attr->qp_state == IBV_QPS_RTR) {
		error = enter_rtr(qp, &ports[qp->port - 1], attr);
	} else {
		require(attr->timeout && attr->retry_cnt < 7 && attr->rnr_retry < 7,
			"this queue pair could retry for ever");
		qp->sq_psn = attr->sq_psn;
		ports[qp->port - 1].last_timeout = attr->timeout;
		ports[qp->port - 1].last_retry_count = attr->retry_cnt;
		ports[qp->port - 1].last_rnr_retry = qp->rnr_retry = attr->rnr_retry;
	}
	if (!error)
		qp->state = ibv->state = attr->qp_state;
	return error;
}
