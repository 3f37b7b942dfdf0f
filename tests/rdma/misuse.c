/*
 * Connects a queue pair to itself, and then makes the mistake that is named on the command line.
 * Some names are no violation: for those it prints the status of each completion instead.
 */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <string.h>

#define MISTAKE(name) (!strcmp(mistake, name))

static const char *mistake;
static char buffer[4096], lent[4096];

static void connect_to_itself(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .path_mtu = IBV_MTU_1024, .timeout = 14,
		.dest_qp_num = qp->qp_num, .retry_cnt = MISTAKE("endless-retry") ? 7 : 6,
		.qp_access_flags = IBV_ACCESS_REMOTE_WRITE, .ah_attr = { .dlid = 1, .port_num = 1 },
	};

	ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
	attr.qp_state = IBV_QPS_RTR;
	ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
		      IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
	attr.qp_state = IBV_QPS_RTS;
	ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC |
		      IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT);
}

static struct ibv_qp *open_qp(struct ibv_pd *pd)
{
	struct ibv_comp_channel *channel = ibv_create_comp_channel(pd->context);
	struct ibv_cq *cq = ibv_create_cq(pd->context, 8, NULL, channel, 0);
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .cap = { 8, 0, 1, 1, 0 },
					 .qp_type = IBV_QPT_RC, .sq_sig_all = 1 };
	struct ibv_qp *qp = ibv_create_qp(pd, &init);

	connect_to_itself(qp);
	return qp;
}

static void post(struct ibv_qp *qp, struct ibv_send_wr wr)
{
	struct ibv_send_wr *bad;

	ibv_post_send(qp, &wr, &bad);
}

static void print_completions(struct ibv_qp *qp)
{
	struct ibv_wc wc;

	ibv_req_notify_cq(qp->send_cq, 0);
	while (ibv_poll_cq(qp->send_cq, 1, &wc))
		printf("%d ", wc.status);
}

/* Binds a window, writes through it and invalidates it. The queues are left to the exit. */
static int use_a_window(struct ibv_context *context)
{
	struct ibv_pd *pd = ibv_alloc_pd(context), *other_pd = ibv_alloc_pd(context);
	struct ibv_qp *qp = open_qp(pd), *other_qp = open_qp(pd);
	uint64_t iova = (uintptr_t)lent + (MISTAKE("window-iova") ? 1ull << 30 : 1ull << 31);
	int access = IBV_ACCESS_LOCAL_WRITE | (MISTAKE("window-no-bind-flag") ? 0 : IBV_ACCESS_MW_BIND);
	struct ibv_mr *source = (ibv_reg_mr)(pd, buffer, sizeof(buffer), 0);
	struct ibv_mr *mr = ibv_reg_mr_iova2(pd, lent, sizeof(lent), iova,
					     access | IBV_ACCESS_RELAXED_ORDERING);
	struct ibv_mw *mw = ibv_alloc_mw(MISTAKE("window-other-pd") ? other_pd : pd, IBV_MW_TYPE_2);
	uint32_t key = mw ? ibv_inc_rkey(mw->rkey) + 256 * MISTAKE("window-foreign-key") : 0;
	struct ibv_sge from = { (uintptr_t)buffer, 64, source->lkey };
	struct ibv_send_wr bind = { .opcode = IBV_WR_BIND_MW, .bind_mw = { mw, key, {
		mr, iova + 64, MISTAKE("window-too-long") ? sizeof(lent) : 64, IBV_ACCESS_REMOTE_WRITE } } };
	struct ibv_send_wr write = { .opcode = IBV_WR_RDMA_WRITE, .sg_list = &from, .num_sge = 1,
				     .wr.rdma = { iova + 64 + MISTAKE("window-write-past-end"),
						  key - MISTAKE("window-write-old-key") } };
	struct ibv_send_wr invalidate = { .opcode = IBV_WR_LOCAL_INV,
					  .send_flags = MISTAKE("window-no-fence") ? 0 : IBV_SEND_FENCE,
					  .invalidate_rkey = key - MISTAKE("window-stale-key") };

	if (!mw)
		return 3;
	memset(buffer, 1, sizeof(buffer));
	post(qp, bind);
	if (MISTAKE("window-bound-twice"))
		post(qp, bind);
	post(MISTAKE("window-write-other-qp") ? other_qp : qp, write);
	if (MISTAKE("window-source-gone"))
		ibv_dereg_mr(source);
	if (!MISTAKE("window-left-bound") && !MISTAKE("window-freed-bound"))
		post(MISTAKE("window-other-qp") ? other_qp : qp, invalidate);
	if (MISTAKE("window-write-late"))
		post(qp, write);
	print_completions(qp);
	print_completions(other_qp);
	printf("stop ");
	ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE);
	print_completions(qp);
	printf("%s", lent[65] ? "written" : "untouched");
	if (MISTAKE("window-outlives-pd"))
		ibv_dealloc_pd(pd);
	if (!MISTAKE("window-left-bound"))
		ibv_dealloc_mw(mw);
	return ibv_dereg_mr(mr) || ibv_dereg_mr(source);
}

static int send_and_receive(struct ibv_context *context)
{
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_mr *mr = (ibv_reg_mr)(pd, buffer, sizeof(buffer), IBV_ACCESS_LOCAL_WRITE);
	struct ibv_cq *cq = ibv_create_cq(context, MISTAKE("small-cq") ? 5 : 6, NULL, channel,
					  context->num_comp_vectors - !MISTAKE("no-such-vector"));
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .cap = { 2, 4, 1, 1, 0 },
					 .qp_type = IBV_QPT_RC };
	struct ibv_qp *qp = ibv_create_qp(pd, &init);
	struct ibv_sge from = { (uintptr_t)buffer, 64, mr->lkey + MISTAKE("wrong-key") };
	struct ibv_sge to = { (uintptr_t)buffer + 64, 64, mr->lkey };
	struct ibv_send_wr send = { .sg_list = &from, .num_sge = 1, .opcode = IBV_WR_SEND,
				    .send_flags = IBV_SEND_SIGNALED }, *bad_send;
	struct ibv_recv_wr receive = { .sg_list = &to, .num_sge = 1 }, *bad_receive;
	struct ibv_wc wc[6];
	void *cq_context;

	connect_to_itself(qp);
	for (int i = 0; i < (MISTAKE("no-receive") ? 1 : 4); i++)
		ibv_post_recv(qp, &receive, &bad_receive);
	ibv_req_notify_cq(cq, 0);
	for (int i = 0; i < (MISTAKE("unpolled-sends") ? 3 : 2); i++)
		ibv_post_send(qp, &send, &bad_send);
	buffer[0] = MISTAKE("early-reuse");
	ibv_get_cq_event(channel, &cq, &cq_context);
	ibv_ack_cq_events(cq, !MISTAKE("unacked-event"));
	if (ibv_poll_cq(cq, 6, wc) != 1)
		return 1; /* the other three land just before the next arming */
	ibv_req_notify_cq(cq, 0);
	if (ibv_poll_cq(cq, 6, wc) != 3)
		return 2;
	if (!MISTAKE("wrong-order"))
		ibv_destroy_qp(qp);
	ibv_destroy_cq(cq);
	ibv_destroy_comp_channel(channel);
	ibv_dereg_mr(mr);
	if (!MISTAKE("leak"))
		ibv_dealloc_pd(pd);
	return ibv_close_device(context);
}

int main(int argc, char **argv)
{
	struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);

	mistake = argv[argc - 1];
	return strncmp(mistake, "window", 6) ? send_and_receive(context) : use_a_window(context);
}
