/* Connects a queue pair to itself, and then makes the mistake that is named on the command line. */
#include <infiniband/verbs.h>
#include <string.h>

#define MISTAKE(name) (!strcmp(argv[1], name))

static char buffer[4096];

int main(int argc, char **argv)
{
	struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_mr *mr = (ibv_reg_mr)(pd, buffer, sizeof(buffer), IBV_ACCESS_LOCAL_WRITE);
	struct ibv_cq *cq = ibv_create_cq(context, MISTAKE("small-cq") ? 5 : 6, NULL, channel, 0);
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .cap = { 2, 4, 1, 1, 0 },
					 .qp_type = IBV_QPT_RC };
	struct ibv_qp *qp = ibv_create_qp(pd, &init);
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .path_mtu = IBV_MTU_1024, .timeout = 14,
		.dest_qp_num = qp->qp_num, .retry_cnt = MISTAKE("endless-retry") ? 7 : 6,
		.ah_attr = { .dlid = 1, .port_num = 1 },
	};
	struct ibv_sge from = { (uintptr_t)buffer, 64, mr->lkey + MISTAKE("wrong-key") };
	struct ibv_sge to = { (uintptr_t)buffer + 64, 64, mr->lkey };
	struct ibv_send_wr send = { .sg_list = &from, .num_sge = 1, .opcode = IBV_WR_SEND,
				    .send_flags = IBV_SEND_SIGNALED }, *bad_send;
	struct ibv_recv_wr receive = { .sg_list = &to, .num_sge = 1 }, *bad_receive;
	struct ibv_wc wc[6];
	void *cq_context;

	(void)argc;
	ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
	attr.qp_state = IBV_QPS_RTR;
	ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
		      IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
	attr.qp_state = IBV_QPS_RTS;
	ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC |
		      IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT);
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
