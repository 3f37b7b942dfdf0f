/*
 * A link's pool: its ring for sending, and then its slots for receiving.
 *
 * A posted receive cannot be taken back, so a change of pool takes three steps. The new one is made
 * here, as the link's `spare`. The data path swaps the two when it can next send, and has the peer
 * use up the old slots: see rdma_stream.c. The old one is freed here, once the card is done with it.
 */
#include <stdlib.h>
#include <sys/mman.h>

#include "rdma_private.h"

static bool is_valid(struct msgr_pool_shape shape)
{
	return msgr_is_slot_size(shape.slot_size) && shape.ring_size >= MSGR_MIN_RING_SIZE &&
	       !(shape.ring_size & (shape.ring_size - 1));
}

int msgr_pool_create(struct msgr_link *link, struct msgr_pool_shape shape, struct msgr_pool *pool)
{
	size_t size = shape.ring_size + (size_t)link->config.slots * shape.slot_size;
	struct ibv_mr *mr = NULL;
	void *start;
	int error;

	if (!is_valid(shape))
		return -EINVAL;
	start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (start == MAP_FAILED)
		return -errno;
	errno = 0;
	/* A child has no use for it, and on old kernels would take the pinned pages from us. */
	if (!madvise(start, size, MADV_DONTFORK))
		mr = msgr_register(link->domain, start, size, (uintptr_t)start,
				   IBV_ACCESS_LOCAL_WRITE);
	if (!mr) {
		error = msgr_errno();
		munmap(start, size);
		return error;
	}
	*pool = (struct msgr_pool){ shape, start, size, mr };
	return 0;
}

void msgr_pool_free(struct msgr_pool *pool)
{
	/* Memory that the card will not let go of is never reused. */
	if (pool->mr && !msgr_unless_gone(msgr_ibv.dereg_mr(pool->mr)))
		munmap(pool->start, pool->size);
	*pool = (struct msgr_pool){ 0 };
}

int msgr_link_resize(struct msgr_link *link, struct msgr_pool_shape shape)
{
	int error = msgr_link_error(link);

	if (error || link->resizing != MSGR_STEADY)
		return error ?: -EBUSY;
	error = msgr_pool_create(link, shape, &link->spare);
	if (error)
		return error;
	link->resizing = MSGR_PREPARED;
	msgr_link_error(link); /* which swaps them, if it can */
	return 0;
}

bool msgr_link_finish_resize(struct msgr_link *link)
{
	if (!msgr_link_error(link) && link->resizing == MSGR_DRAINING && !link->spare_slots &&
	    !link->spare_sends) {
		msgr_pool_free(&link->spare);
		link->resizing = MSGR_STEADY;
	}
	return link->resizing == MSGR_STEADY;
}

const uint64_t *msgr_link_moved(struct msgr_link *link)
{
	return &link->moved;
}
