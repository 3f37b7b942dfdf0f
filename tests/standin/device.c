/* Devices, their tables and their asynchronous events. */
#include "standin.h"

#include <limits.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>

struct device {
	struct ibv_device ibv;
	struct card *card;
	uint32_t incarnation;
	struct device *older;
};

struct fabric *fabric;
pid_t self;

static char folder[PATH_MAX / 2];
static struct device *devices[MAX_DEVICES];
static pthread_mutex_t devices_lock = PTHREAD_MUTEX_INITIALIZER;

void violation(const char *format, ...)
{
	char text[256], path[PATH_MAX];
	va_list args;

	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	fprintf(stderr, "VERBS CONTRACT VIOLATED: %s\n", text);
	snprintf(path, sizeof(path), "%s/violations", folder);
	dprintf(open(path, O_WRONLY | O_CREAT | O_APPEND, 0666), "%s\n", text);
	abort();
}

void *fail(int error)
{
	errno = error;
	return NULL;
}

void lock(pthread_mutex_t *mutex)
{
	if (pthread_mutex_lock(mutex) == EOWNERDEAD)
		pthread_mutex_consistent(mutex);
}

/* A card would do its own waiting, so this is not the caller's time. */
void lock_as(struct card *card, pthread_mutex_t *mutex)
{
	int error = pthread_mutex_trylock(mutex);

	if (error == EOWNERDEAD) {
		pthread_mutex_consistent(mutex);
	} else if (error) {
		uint64_t start = now_ns(CLOCK_THREAD_CPUTIME_ID);

		lock(mutex);
		card->copy_ns += now_ns(CLOCK_THREAD_CPUTIME_ID) - start;
	}
}

uint64_t now_ns(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return now.tv_sec * 1000000000ull + now.tv_nsec;
}

struct command begin_command(struct card *card)
{
	card->commands++;
	card->charged_ns += COMMAND_NS;
	return (struct command){ card, now_ns(CLOCK_THREAD_CPUTIME_ID) };
}

void end_command(struct command *command)
{
	command->card->copy_ns += now_ns(CLOCK_THREAD_CPUTIME_ID) - command->start;
}

static void note_process(void)
{
	self = getpid();
	prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY); /* Yama would keep the peers' bytes out */
}

__attribute__((constructor)) static void attach(void)
{
	char path[PATH_MAX];
	int fd;

	require(getenv("STANDIN_FABRIC") && getenv("STANDIN_HOST"), "no fabric or host is named");
	snprintf(folder, sizeof(folder), "%s", getenv("STANDIN_FABRIC"));
	snprintf(path, sizeof(path), "%s/fabric", folder);
	fd = open(path, O_RDWR | O_CLOEXEC);
	require(fd >= 0 && !ftruncate(fd, sizeof(*fabric)), "%s: %m", path);
	fabric = mmap(NULL, sizeof(*fabric), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	close(fd);
	require(fabric != MAP_FAILED, "mmap: %m");
	require(fabric->card_size == sizeof(struct card), "__init__.py and standin.h disagree");
	note_process();
	pthread_atfork(NULL, NULL, note_process);
}

static char *pipe_path(char *path, const char *kind, uint32_t card, uint32_t serial)
{
	snprintf(path, PATH_MAX, "%s/%s-%u-%u", folder, kind, card, serial);
	return path;
}

/* Open for reading too, so that a writer never blocks in open or gets SIGPIPE. */
int open_pipe(const char *kind, uint32_t card, uint32_t serial, bool create)
{
	char path[PATH_MAX];

	pipe_path(path, kind, card, serial);
	if (create && mkfifo(path, 0666))
		return -1;
	return open(path, O_RDWR | O_CLOEXEC);
}

void remove_pipe(const char *kind, uint32_t card, uint32_t serial)
{
	char path[PATH_MAX];

	unlink(pipe_path(path, kind, card, serial));
}

struct context *context_of(struct ibv_context *ibv)
{
	struct context *context = (struct context *)ibv;

	require(context->pid == self, "a forked child used its parent's object");
	return context;
}

const char *ibv_get_sysfs_path(void)
{
	return folder;
}

/* As in libibverbs, a device keeps its address until it goes, and returns with another. */
struct ibv_device **ibv_get_device_list(int *result)
{
	struct ibv_device **list = calloc(MAX_DEVICES + 1, sizeof(*list));
	int count = 0;

	lock(&devices_lock);
	for (int i = 0; i < MAX_DEVICES; i++) {
		struct card *card = &fabric->cards[i];

		if (!card->listed || strcmp(card->host, getenv("STANDIN_HOST")))
			continue;
		if (!devices[i] || devices[i]->incarnation != card->incarnation) {
			struct device *device = calloc(1, sizeof(*device));

			*device = (struct device){ .card = card, .incarnation = card->incarnation,
						   .older = devices[i] };
			device->ibv.node_type = IBV_NODE_CA;
			device->ibv.transport_type = card->transport;
			strcpy(device->ibv.name, card->name);
			devices[i] = device;
		}
		list[count++] = &devices[i]->ibv;
	}
	pthread_mutex_unlock(&devices_lock);
	if (result)
		*result = count;
	return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
	free(list);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	struct card *card = ((struct device *)device)->card;
	uint32_t serial = ++fabric->serial;
	struct context *context;
	int fd;

	if (card->open_errno || !card->listed)
		return fail(card->open_errno ?: ENODEV);
	fd = open_pipe("events", card - fabric->cards, serial, true);
	if (fd < 0)
		return NULL;
	context = calloc(1, sizeof(*context));
	context->ibv = (struct ibv_context){
		.device = device,
		.ops = { .poll_cq = poll_cq, .req_notify_cq = req_notify_cq,
			 .post_send = post_send, .post_recv = post_recv,
			 .alloc_mw = alloc_mw, .dealloc_mw = dealloc_mw },
		.cmd_fd = -1,
		.async_fd = fd,
		.num_comp_vectors = card->vectors,
		.mutex = PTHREAD_MUTEX_INITIALIZER,
	};
	context->card = card;
	context->pid = self;
	context->serial = serial;
	context->resets = card->resets;
	card->contexts++;
	return &context->ibv;
}

int ibv_close_device(struct ibv_context *ibv)
{
	struct context *context = context_of(ibv);

	require(!context->objects, "a device was closed with %d objects", context->objects);
	remove_pipe("events", context->card - fabric->cards, context->serial);
	close(ibv->async_fd);
	context->card->contexts--;
	free(context);
	return 0;
}

int ibv_query_device(struct ibv_context *ibv, struct ibv_device_attr *attr)
{
	struct context *context = context_of(ibv);
	COMMAND(context->card);

	*attr = (struct ibv_device_attr){
		.max_qp = MAX_QUEUES, .max_qp_wr = MAX_WR, .max_sge = 1, .max_cq = MAX_QUEUES,
		.max_cqe = MAX_CQE, .max_mr = MAX_MRS, .max_pd = MAX_QUEUES, .max_pkeys = MAX_PKEYS,
		.phys_port_cnt = context->card->port_count, .vendor_id = context->card->vendor_id,
	};
	if (context->card->windows) {
		attr->device_cap_flags = IBV_DEVICE_MEM_WINDOW; /* as irdma, with no word of type 2 */
		attr->max_mw = MAX_MWS_PER_CONTEXT;
	}
	return is_dead(context) ? EIO : 0;
}

int ibv_query_port(struct ibv_context *ibv, uint8_t number, struct _compat_ibv_port_attr *result)
{
	struct context *context = context_of(ibv);
	struct ibv_port_attr attr;
	struct port *port;
	COMMAND(context->card);

	require(number >= 1 && number <= context->card->port_count, "there is no port %d", number);
	port = &context->card->ports[number - 1];
	attr = (struct ibv_port_attr){
		.state = port->active ? IBV_PORT_ACTIVE : IBV_PORT_DOWN,
		.max_mtu = IBV_MTU_4096,
		.active_mtu = __builtin_ctz(port->mtu) - 7,
		.gid_tbl_len = MAX_GIDS,
		.max_msg_sz = MAX_MESSAGE,
		.pkey_tbl_len = MAX_PKEYS,
		.lid = port->lid,
		.link_layer = port->infiniband ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET,
		.flags = port->grh_required ? IBV_QPF_GRH_REQUIRED : 0,
	};
	/* The bare symbol fills only the older, shorter structure. */
	memcpy(result, &attr, offsetof(struct ibv_port_attr, port_cap_flags2));
	return is_dead(context) ? EIO : 0;
}

int ibv_query_pkey(struct ibv_context *ibv, uint8_t number, int index, __be16 *pkey)
{
	struct card *card = context_of(ibv)->card;
	COMMAND(card);

	require(index >= 0 && index < MAX_PKEYS, "there is no P_Key %d", index);
	card->pkey_reads++;
	*pkey = htobe16(card->ports[number - 1].pkeys[index]);
	return 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *ibv, struct ibv_gid_entry *entries, size_t room,
			     uint32_t flags, size_t entry_size)
{
	struct context *context = context_of(ibv);
	size_t count = 0;

	require(!flags && entry_size == sizeof(*entries), "bad arguments for the GID table");
	if (is_dead(context))
		return -EIO;
	for (uint32_t port = 0; port < context->card->port_count; port++) {
		for (uint32_t index = 0; index < MAX_GIDS; index++) {
			struct row *row = &context->card->ports[port].rows[index];

			if (!row->valid)
				continue;
			if (count == room)
				return -EINVAL;
			entries[count] = (struct ibv_gid_entry){
				.gid_index = index, .port_num = port + 1,
				.gid_type = row->type, .ndev_ifindex = row->ifindex,
			};
			memcpy(entries[count++].gid.raw, row->gid, sizeof(row->gid));
		}
	}
	return count;
}

static bool is_of_qp(int type)
{
	return (type >= IBV_EVENT_QP_FATAL && type <= IBV_EVENT_PATH_MIG_ERR) ||
	       type == IBV_EVENT_QP_LAST_WQE_REACHED;
}

/* Returns false if the queue has gone, and its event with it. */
static bool attach_queue(struct context *context, uint32_t qpn, struct ibv_async_event *event)
{
	struct qp *found = NULL;

	lock(&context->ibv.mutex);
	for (struct qp *qp = context->qps; qp; qp = qp->next)
		if (!qpn || qp->ibv.qp_num == qpn)
			found = qp;
	if (found) {
		context->unacked++;
		if (event->event_type == IBV_EVENT_CQ_ERR)
			event->element.cq = found->ibv.recv_cq;
		else
			event->element.qp = &found->ibv;
		/* With no flushes, so that the event is the only notice. */
		if (event->event_type <= IBV_EVENT_QP_ACCESS_ERR)
			found->shared->state = IBV_QPS_ERR;
	}
	pthread_mutex_unlock(&context->ibv.mutex);
	return found;
}

int ibv_get_async_event(struct ibv_context *ibv, struct ibv_async_event *event)
{
	struct context *context = context_of(ibv);
	struct notice notice;

	require(fcntl(ibv->async_fd, F_GETFL) & O_NONBLOCK, "the async descriptor would block");
	while (read(ibv->async_fd, &notice, sizeof(notice)) == sizeof(notice)) {
		if (notice.type < 0) { /* closed by the kernel: for ever readable, and EIO */
			require(write(ibv->async_fd, &notice, sizeof(notice)) > 0, "write: %m");
			errno = EIO;
			break;
		}
		event->event_type = notice.type;
		event->element.port_num = notice.subject;
		if ((notice.type != IBV_EVENT_CQ_ERR && !is_of_qp(notice.type)) ||
		    attach_queue(context, notice.subject, event))
			return 0;
	}
	return -1;
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
	if (event->event_type == IBV_EVENT_CQ_ERR)
		context_of(event->element.cq->context)->unacked--;
	else if (is_of_qp(event->event_type))
		context_of(event->element.qp->context)->unacked--;
}

const char *ibv_event_type_str(enum ibv_event_type type)
{
	static const char *const names[] = { "CQ error", "local work queue catastrophic error",
					     "invalid request local work queue error",
					     "local access violation work queue error" };

	if (type == IBV_EVENT_DEVICE_FATAL)
		return "local catastrophic error";
	return type <= IBV_EVENT_QP_ACCESS_ERR ? names[type] : "another event";
}

const char *ibv_wc_status_str(enum ibv_wc_status status)
{
	switch (status) {
	case IBV_WC_WR_FLUSH_ERR:
		return "Work Request Flushed Error";
	case IBV_WC_MW_BIND_ERR:
		return "memory bind operation error";
	case IBV_WC_RNR_RETRY_EXC_ERR:
		return "RNR retry counter exceeded";
	case IBV_WC_REM_INV_REQ_ERR:
		return "remote invalid request error";
	case IBV_WC_REM_ACCESS_ERR:
		return "remote access error";
	case IBV_WC_RETRY_EXC_ERR:
		return "transport retry counter exceeded";
	default:
		return "another status";
	}
}
