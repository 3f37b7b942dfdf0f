/* Protection domains, regions and type 2 windows, and whom their keys admit. */
#include "standin.h"

#include <sys/mman.h>

enum { PAGE = 4096 };

/* mlx4 may choose pages this large, and mlx5 binds no more at once. */
#define TWO_GIB (1ull << 31)

struct mr {
	struct ibv_mr ibv;
	atomic_int windows;
};

struct mw {
	struct ibv_mw ibv;
	struct mr *mr; /* while it is bound */
};

static atomic_long pinned;
static bool fork_initialized;
/* Where the search for a free window begins, so that a freed one is reused at once. */
static atomic_int next_window;
static struct mw *windows[MAX_MWS];

int pin(long bytes)
{
	const char *limit = getenv("STANDIN_MEMLOCK");

	if ((pinned += bytes) <= (limit ? atol(limit) : __LONG_MAX__) || bytes < 0)
		return 0;
	pinned -= bytes;
	return atol(limit) ? ENOMEM : EPERM;
}

static long pages_of(void *address, size_t size)
{
	return ((uintptr_t)address % PAGE + size + PAGE - 1) / PAGE * PAGE;
}

static int advise(void *address, size_t size, int advice)
{
	return madvise((void *)((uintptr_t)address / PAGE * PAGE), pages_of(address, size), advice);
}

enum ibv_fork_status ibv_is_fork_initialized(void)
{
	if (!getenv("STANDIN_OLD_KERNEL"))
		return IBV_FORK_UNNEEDED;
	return fork_initialized ? IBV_FORK_ENABLED : IBV_FORK_DISABLED;
}

int ibv_fork_init(void)
{
	fork_initialized |= !pinned;
	return fork_initialized ? 0 : EINVAL;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *ibv)
{
	struct context *context = context_of(ibv);
	struct pd *pd;
	COMMAND(context->card);

	if (is_dead(context))
		return fail(EIO);
	pd = make(context, sizeof(*pd));
	pd->ibv = (struct ibv_pd){ ibv, CLAIM(pds) };
	make_lock(&fabric->pds[pd->ibv.handle].lock, &fabric->pds[pd->ibv.handle].has_lock);
	return &pd->ibv;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
	struct context *context = context_of(pd->context);
	COMMAND(context->card);

	require(!((struct pd *)pd)->windows, "a protection domain was freed before its windows");
	require(!((struct pd *)pd)->users, "a protection domain was freed while in use");
	fabric->pds[pd->handle].owner = 0;
	return unmake(context, pd);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t size, uint64_t iova,
				unsigned int access)
{
	struct context *context = context_of(pd->context);
	struct card *card = context->card;
	int populate = access & IBV_ACCESS_LOCAL_WRITE ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
	struct shared_mr *shared;
	struct ibv_mr *mr;
	int error;
	COMMAND(card);

	require(size, "an empty region");
	require(iova % TWO_GIB == (uintptr_t)address % TWO_GIB,
		"the iova differs from the address modulo 2^31, so mlx4 may reach other memory");
	require(!(access & IBV_ACCESS_REMOTE_WRITE) || access & IBV_ACCESS_LOCAL_WRITE,
		"REMOTE_WRITE needs LOCAL_WRITE");
	if (getenv("STANDIN_OLD_KERNEL"))
		require(fork_initialized && ((uintptr_t)address | size) % PAGE == 0,
			"this registration would harm a forked child, or its parent");
	if (is_dead(context))
		return fail(EIO);
	/* Pinning faults the pages in, and fails for writing to memory that is read-only. */
	if (advise(address, size, populate) && !advise(NULL, 0, populate))
		return fail(EFAULT);
	if ((error = pin(pages_of(address, size))))
		return fail(error);
	if (getenv("STANDIN_DONTFORK"))
		advise(address, size, MADV_DONTFORK);
	mr = make(context, sizeof(struct mr));
	*mr = (struct ibv_mr){ pd->context, pd, address, size, .handle = CLAIM(mrs) };
	mr->lkey = mr->rkey = mr->handle | KEY_OF_MR; /* a card's cache may reuse a key at once */
	shared = &fabric->mrs[mr->handle];
	shared->pd = pd->handle;
	shared->access = access;
	shared->address = (uintptr_t)address;
	shared->iova = card->ignores_iova ? shared->address : iova;
	shared->size = size;
	shared->key = mr->lkey;
	((struct pd *)pd)->users++;
	card->registrations++;
	card->relaxed_registrations += !!(access & IBV_ACCESS_RELAXED_ORDERING);
	card->registered_bytes += size;
	card->pinned_bytes += pages_of(address, size);
	card->charged_ns += size * PIN_PS_PER_BYTE / 1000;
	return mr;
}

struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *address, size_t size, uint64_t iova,
			       int access)
{
	return ibv_reg_mr_iova2(pd, address, size, iova, access);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t size, int access)
{
	return ibv_reg_mr_iova2(pd, address, size, (uintptr_t)address, access);
}

/* Until a completion says otherwise, a card may read a WRITE's source again to retransmit it. */
static bool is_being_written_from(struct context *context, uint32_t key)
{
	bool found = false;

	lock(&context->ibv.mutex);
	for (struct qp *qp = context->qps; qp; qp = qp->next)
		if (qp->shared->state != IBV_QPS_ERR)
			for (uint32_t i = qp->retired; (int32_t)(qp->posted - i) > 0; i++)
				found |= qp->sent[i % MAX_WR].source == key;
	pthread_mutex_unlock(&context->ibv.mutex);
	return found;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
	struct context *context = context_of(mr->context);
	pthread_mutex_t *mutex = &fabric->pds[mr->pd->handle].lock;
	COMMAND(context->card);

	require(!((struct mr *)mr)->windows, "a region was deregistered under a bound window");
	require(is_dead(context) || !is_being_written_from(context, mr->lkey),
		"a WRITE's source was deregistered before its completion");
	lock(mutex);
	fabric->mrs[mr->handle].key = 0;
	fabric->mrs[mr->handle].owner = 0;
	pthread_mutex_unlock(mutex);
	if (getenv("STANDIN_DONTFORK"))
		advise(mr->addr, mr->length, MADV_DOFORK);
	pin(-pages_of(mr->addr, mr->length));
	context->card->pinned_bytes -= pages_of(mr->addr, mr->length);
	context->card->charged_ns += mr->length * UNPIN_PS_PER_BYTE / 1000;
	((struct pd *)mr->pd)->users--;
	return unmake(context, mr);
}

static bool is_inside(uint64_t start, uint64_t size, uint64_t outer_start, uint64_t outer_size)
{
	return start >= outer_start && size <= outer_size && start - outer_start <= outer_size - size;
}

uint64_t in_region(struct shared_qp *qp, uint32_t key, uint64_t iova, uint64_t size,
		   uint32_t access)
{
	struct shared_mr *mr = &fabric->mrs[key % MAX_MRS];

	if (!key || mr->key != key || mr->pd != qp->pd || (mr->access & access) != access ||
	    !is_inside(iova, size, mr->iova, mr->size))
		return 0;
	return iova - mr->iova + mr->address;
}

static uint32_t window_index(uint32_t key)
{
	return (key >> 8) % MAX_MWS;
}

/* As on a card, a window knows its queue pair by number and domain, and a number is reused. */
uint64_t write_target(struct shared_qp *qp, uint32_t key, uint64_t iova, uint64_t size)
{
	struct shared_mw *mw = &fabric->mws[window_index(key)];

	if (!(key & KEY_OF_MW))
		return in_region(qp, key, iova, size, IBV_ACCESS_REMOTE_WRITE);
	if (mw->key != key || mw->owner != qp->owner || mw->qpn != qp->qpn ||
	    !(mw->access & IBV_ACCESS_REMOTE_WRITE) || !is_inside(iova, size, mw->iova, mw->size))
		return 0;
	return in_region(qp, mw->mr, iova, size, 0);
}

struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type)
{
	struct context *context = context_of(pd->context);
	struct mw *mw;
	int index;
	COMMAND(context->card);

	require(type == IBV_MW_TYPE_2, "the stand-in has only type 2 windows");
	if (is_dead(context))
		return fail(EIO);
	if (!context->card->windows)
		return fail(EOPNOTSUPP);
	if (context->windows >= MAX_MWS_PER_CONTEXT)
		return fail(ENOMEM);
	index = CLAIM_FROM(mws, next_window);
	next_window = index + 1;
	fabric->mws[index].key = 0;
	mw = windows[index] = make(context, sizeof(*mw));
	mw->ibv = (struct ibv_mw){ pd->context, pd, KEY_OF_MW | index << 8, index, type };
	context->windows++;
	((struct pd *)pd)->windows++;
	return &mw->ibv;
}

static void unbind(struct mw *mw)
{
	lock_as(context_of(mw->ibv.context)->card, &fabric->pds[mw->ibv.pd->handle].lock);
	fabric->mws[mw->ibv.handle].key = 0;
	pthread_mutex_unlock(&fabric->pds[mw->ibv.pd->handle].lock);
	if (mw->mr)
		mw->mr->windows--;
	mw->mr = NULL;
}

int dealloc_mw(struct ibv_mw *mw)
{
	struct context *context = context_of(mw->context);
	COMMAND(context->card);

	unbind((struct mw *)mw);
	windows[mw->handle] = NULL;
	fabric->mws[mw->handle].owner = 0;
	if ((int)mw->handle < next_window)
		next_window = mw->handle;
	context->windows--;
	((struct pd *)mw->pd)->windows--;
	return unmake(context, mw);
}

int bind_window(struct qp *qp, struct ibv_send_wr *wr)
{
	const uint32_t needed = IBV_ACCESS_MW_BIND | IBV_ACCESS_LOCAL_WRITE;
	struct card *card = context_of(qp->ibv.context)->card;
	struct ibv_mw_bind_info *info = &wr->bind_mw.bind_info;
	struct mw *mw = (struct mw *)wr->bind_mw.mw;
	struct shared_mw *shared = &fabric->mws[mw->ibv.handle];

	require(!mw->mr, "a window was bound while it was not free");
	require(mw->ibv.pd == qp->ibv.pd && info->mr && info->mr->pd == qp->ibv.pd,
		"a bind's window, region and queue pair must share a protection domain");
	require((fabric->mrs[info->mr->handle].access & needed) == needed,
		"a window's region needs MW_BIND and LOCAL_WRITE");
	require(info->length && info->length <= TWO_GIB, "a window is empty, or larger than 2 GiB");
	require(in_region(qp->shared, info->mr->lkey, info->addr, info->length, 0),
		"a window reaches outside its region");
	require(wr->bind_mw.rkey >> 8 == (KEY_OF_MW >> 8 | mw->ibv.handle),
		"a bind's key is not its window's");
	require(!(info->mw_access_flags & ~(IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ)),
		"window access %#x is not portable", info->mw_access_flags);
	if (card->bind_fails)
		return IBV_WC_MW_BIND_ERR;
	mw->mr = (struct mr *)info->mr;
	mw->mr->windows++;
	lock_as(card, &fabric->pds[qp->shared->pd].lock);
	shared->qpn = qp->ibv.qp_num;
	shared->mr = info->mr->lkey;
	shared->access = info->mw_access_flags;
	shared->iova = info->addr;
	shared->size = info->length;
	shared->key = wr->bind_mw.rkey;
	pthread_mutex_unlock(&fabric->pds[qp->shared->pd].lock);
	card->binds++;
	return IBV_WC_SUCCESS;
}

int invalidate_window(struct qp *qp, uint32_t key)
{
	struct shared_mw *shared = &fabric->mws[window_index(key)];
	struct mw *mw = windows[window_index(key)];

	require(mw && mw->mr && shared->key == key, "LOCAL_INV needs a bound window's current key");
	require(mw->ibv.pd == qp->ibv.pd && shared->qpn == qp->ibv.qp_num,
		"LOCAL_INV needs the queue pair that bound the window");
	unbind(mw);
	context_of(qp->ibv.context)->card->invalidations++;
	return IBV_WC_SUCCESS;
}
