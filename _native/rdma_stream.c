/*
 * The data path: a byte stream over SENDs. Each SEND is a header and then bytes of the stream.
 *
 * - A SEND with bytes costs a credit, which stands for a posted receive. A credit goes back only
 *   after its slot is posted again, so the receiver is always ready.
 * - Credits ride on every header. A header goes alone only when a whole share is owed, and costs
 *   nothing. The peer cannot spend that share again before it has seen the header and posted its
 *   slot anew, so at most one for each share is ever in flight: those are the reserved slots.
 *   Nothing answers a lone header, so an idle link falls silent.
 * - A send request and its part of the ring are free only once a completion for it, or for a
 *   later one, has been polled. Under a quarter of either is ever unsignalled, so whoever finds
 *   no room has a completion coming.
 * - The last request of each ticket is signalled. Requests for windows are posted before any later
 *   WRITE, so tickets finish in order.
 * - A link that changes its pool says so in a filler, which costs a credit but holds no bytes of
 *   the stream. The peer answers with a filler for each slot, before it sends any more bytes. So
 *   the old slots are used up even on an idle link, and no bytes meet a slot of the wrong size.
 * - A failed completion has no valid opcode, so wr_id tells sends from receives.
 * - Errors are final, but bytes that arrived before one can still be read.
 */
#include <endian.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>

#include "rdma_private.h"

enum {
	HEADER_SIZE = 4, /* credits (16 bits, little-endian), flags, zero */
	FLAG_GOODBYE = 1,
	FLAG_FILLER = 2,
	RING_ALIGN = 64,
	BATCH = 32,
};

#define ID_SEND (1ull << 32)
#define ID_TICKET (1ull << 33)
#define ID_WRITE (1ull << 34)

struct chain {
	struct ibv_send_wr requests[BATCH];
	struct ibv_sge pieces[BATCH];
	int count;
};

static uint8_t *slot_address(const struct msgr_pool *pool, uint32_t slot)
{
	return pool->start + pool->shape.ring_size + (size_t)slot * pool->shape.slot_size;
}

static bool queue_has_room(struct msgr_link *link)
{
	return link->may_send && link->posted - link->retired < MSGR_SEND_DEPTH;
}

/* The size of the largest SEND that can be made now, header included, or 0. */
static uint32_t send_room(struct msgr_link *link)
{
	uint32_t size = link->pool.shape.ring_size;
	uint32_t unused = size - (link->ring_head - link->ring_tail);
	uint32_t to_end = size - (link->ring_head & (size - 1));

	return queue_has_room(link) ? MIN(MIN(unused, to_end), link->peer_slot_size) : 0;
}

static void make_signalled(struct msgr_link *link, struct ibv_send_wr *request, uint64_t id)
{
	request->wr_id |= id;
	request->send_flags |= IBV_SEND_SIGNALED;
	link->signalled = link->posted;
	link->ring_signalled = link->ring_head;
}

static struct ibv_send_wr *add_request(struct msgr_link *link, struct chain *chain, int opcode,
				       struct ibv_sge piece)
{
	struct ibv_send_wr *request = &chain->requests[chain->count];
	bool is_inline = opcode == IBV_WR_SEND && piece.length <= link->max_inline;

	link->ring_after[link->posted++ % MSGR_SEND_DEPTH] = link->ring_head;
	chain->pieces[chain->count] = piece;
	*request = (struct ibv_send_wr){
		.wr_id = ID_SEND | link->posted,
		.sg_list = &chain->pieces[chain->count],
		.num_sge = piece.length > 0,
		.opcode = opcode,
		.send_flags = is_inline ? IBV_SEND_INLINE : 0,
	};
	/* siw lends TCP the pages of an unsignalled request, for longer than we could know. */
	if ((link->iwarp && !is_inline) || link->posted - link->signalled >= MSGR_SEND_DEPTH / 4 ||
	    link->ring_head - link->ring_signalled >= link->pool.shape.ring_size / 4)
		make_signalled(link, request, 0);
	if (chain->count++)
		request[-1].next = request;
	return request;
}

static uint8_t *ring_next(struct msgr_link *link)
{
	return link->pool.start + (link->ring_head & (link->pool.shape.ring_size - 1));
}

/* Adds a SEND of `size` bytes of the stream, and returns where the caller must put them. */
static uint8_t *add_send(struct msgr_link *link, struct chain *chain, uint32_t size, uint8_t flags)
{
	uint8_t *header = ring_next(link);
	struct ibv_sge piece = { (uintptr_t)header, HEADER_SIZE + size, link->pool.mr->lkey };

	header[0] = link->owed;
	header[1] = link->owed >> 8;
	header[2] = flags;
	header[3] = 0;
	link->owed = 0;
	link->moved += size;
	link->ring_head += (piece.length + RING_ALIGN - 1) & -RING_ALIGN;
	add_request(link, chain, IBV_WR_SEND, piece);
	return header + HEADER_SIZE;
}

static void post_chain(struct msgr_link *link, struct chain *chain)
{
	struct ibv_send_wr *bad = NULL;
	int error = chain->count ? abs(link->ops->post_send(link->qp, chain->requests, &bad)) : 0;

	chain->count = 0;
	/* A provider may allocate windows, and yet not know how to bind one. */
	if ((error == EINVAL || error == EOPNOTSUPP) && bad && bad->opcode == IBV_WR_BIND_MW)
		error = EACCES;
	if (error)
		msgr_link_fail(link, -error);
}

static void send_header(struct msgr_link *link, uint8_t flags)
{
	struct chain chain;

	if (link->error || !send_room(link))
		return;
	chain.count = 0;
	add_send(link, &chain, 0, flags);
	post_chain(link, &chain);
}

/* A courtesy that may be lost. Without it the peer learns only when it next sends. */
void msgr_link_say_goodbye(struct msgr_link *link)
{
	send_header(link, FLAG_GOODBYE);
}

void msgr_link_post_windows(struct msgr_link *link)
{
	struct msgr_windows *table = link->windows;
	struct chain chain;

	chain.count = 0;
	while (table && table->head != table->tail && !link->error && queue_has_room(link)) {
		struct msgr_window_request *next = &table->queue[table->head++ % ARRAY_SIZE(table->queue)];
		struct msgr_window *window = next->window;
		struct ibv_send_wr *request = add_request(link, &chain, next->opcode, (struct ibv_sge){ 0 });

		if (next->opcode == IBV_WR_BIND_MW) {
			request->bind_mw.mw = window->mw;
			request->bind_mw.rkey = window->key;
			request->bind_mw.bind_info = window->bind;
			window->mw->rkey = window->former_key;
		} else {
			request->invalidate_rkey = window->former_key = window->key;
			request->send_flags |= IBV_SEND_FENCE;
			table->free[table->free_count++] = window;
		}
		if (next->has_ticket)
			make_signalled(link, request, ID_TICKET);
		if (chain.count == BATCH)
			post_chain(link, &chain);
	}
	post_chain(link, &chain);
}

int msgr_link_post_receives(struct msgr_link *link)
{
	struct ibv_recv_wr requests[BATCH], *bad;
	struct ibv_sge pieces[BATCH];

	for (uint32_t done = 0; done < link->spent_count && !link->error; done += BATCH) {
		uint32_t count = MIN(link->spent_count - done, BATCH);
		int error;

		for (uint32_t i = 0; i < count; i++) {
			uint32_t slot = link->spent[done + i];

			pieces[i] = (struct ibv_sge){ (uintptr_t)slot_address(&link->pool, slot),
						      link->pool.shape.slot_size, link->pool.mr->lkey };
			requests[i] = (struct ibv_recv_wr){
				slot, i + 1 < count ? &requests[i + 1] : NULL, &pieces[i], 1
			};
		}
		error = link->ops->post_recv(link->qp, requests, &bad);
		if (error)
			msgr_link_fail(link, error > 0 ? -error : error);
	}
	link->spent_count = 0;
	return link->error;
}

/* Ends every call that spends slots, so that whatever is owed has been posted. */
static void replenish(struct msgr_link *link)
{
	if (link->spent_count)
		msgr_link_post_receives(link);
	if (link->owed * MSGR_CREDIT_SHARES >= link->config.slots - MSGR_RESERVED_SLOTS)
		send_header(link, 0);
}

static void spend(struct msgr_link *link, uint32_t slot)
{
	link->spent[link->spent_count++] = slot;
	link->spare_slots -= link->in_spare[slot];
	link->in_spare[slot] = false;
}

/* Such a SEND is empty, or has the size of the slots that the peer posts from now on. */
static void on_filler(struct msgr_link *link, const uint8_t *body, uint32_t size)
{
	uint32_t slot_size = 0;

	if (!size)
		return;
	if (size == sizeof(slot_size))
		memcpy(&slot_size, body, size);
	if (msgr_is_slot_size(le32toh(slot_size))) {
		link->peer_slot_size = le32toh(slot_size);
		link->fillers = link->peer_credits + MSGR_RESERVED_SLOTS;
	} else {
		msgr_link_fail(link, -EPROTO);
	}
}

static void on_arrival(struct msgr_link *link, uint32_t slot, uint32_t size)
{
	const struct msgr_pool *pool = link->in_spare[slot] ? &link->spare : &link->pool;
	const uint8_t *header = slot_address(pool, slot);
	uint32_t taken = link->arrival_count + link->owed;
	bool is_filler = header[2] & FLAG_FILLER;

	link->may_send = true;
	link->credits += header[0] | header[1] << 8;
	if (size < HEADER_SIZE || size > pool->shape.slot_size || link->credits > link->peer_credits ||
	    ((size > HEADER_SIZE || is_filler) && taken == link->config.slots - MSGR_RESERVED_SLOTS)) {
		msgr_link_fail(link, -EPROTO);
	} else if (header[2] & FLAG_GOODBYE) {
		msgr_link_fail(link, -ESHUTDOWN);
	} else if (is_filler) {
		on_filler(link, header + HEADER_SIZE, size - HEADER_SIZE);
		spend(link, slot);
		link->owed++;
	} else if (size == HEADER_SIZE) {
		spend(link, slot);
	} else {
		link->arrivals[(link->first_arrival + link->arrival_count++) % MSGR_MAX_SLOTS] =
			(struct msgr_arrival){ slot, header + HEADER_SIZE, header + size };
		link->moved += size - HEADER_SIZE;
	}
}

static void on_failure(struct msgr_link *link, const struct ibv_wc *wc)
{
	bool flushed = wc->status == IBV_WC_WR_FLUSH_ERR;

	/* The flushed receives may come ahead of the send that is to blame. */
	if (link->error && (flushed || link->failure.status != IBV_WC_WR_FLUSH_ERR))
		return;
	link->failure = (struct msgr_completion){ wc->status, wc->vendor_err,
						  msgr_ibv.wc_status_str(wc->status) };
	/* siw has no other status for a send whose TCP connection breaks under it. */
	if (flushed || (link->iwarp && wc->status == IBV_WC_LOC_QP_OP_ERR))
		link->error = -ECONNRESET;
	else if (wc->status == IBV_WC_MW_BIND_ERR ||
		 (wc->status == IBV_WC_REM_ACCESS_ERR && !link->has_written))
		link->error = -EACCES;
	else
		link->error = wc->status == IBV_WC_RETRY_EXC_ERR ? -ETIMEDOUT : -EREMOTEIO;
}

static bool has_credit(struct msgr_link *link)
{
	return !link->error && link->credits && send_room(link);
}

/* The requests that are outstanding hold none of the new ring. */
static void change_pool(struct msgr_link *link, struct chain *chain)
{
	struct msgr_pool former = link->pool;
	uint32_t slot_size = htole32(link->spare.shape.slot_size);

	link->pool = link->spare;
	link->spare = former;
	link->resizing = MSGR_DRAINING;
	link->ring_head = link->ring_tail = 0;
	memset(link->ring_after, 0, sizeof(link->ring_after));
	link->spare_slots = link->config.slots;
	memset(link->in_spare, true, link->config.slots);
	link->spare_sends = link->posted - link->retired;
	memcpy(add_send(link, chain, sizeof(slot_size), FLAG_FILLER), &slot_size, sizeof(slot_size));
	make_signalled(link, &chain->requests[chain->count - 1], 0);
	link->credits--;
}

/* Every slot that has been spent must have been posted again. */
static void send_fillers(struct msgr_link *link)
{
	struct chain chain;

	chain.count = 0;
	if (link->resizing == MSGR_PREPARED && has_credit(link))
		change_pool(link, &chain);
	for (; link->fillers && has_credit(link); link->fillers--, link->credits--) {
		add_send(link, &chain, 0, FLAG_FILLER);
		if (chain.count == BATCH)
			post_chain(link, &chain);
	}
	post_chain(link, &chain);
}

/* Empties the completion queue. Nothing is posted meanwhile, so that takes a bounded time. */
static void progress(struct msgr_link *link)
{
	struct ibv_wc batch[BATCH];
	int count;

	if (link->error)
		return;
	do {
		count = link->ops->poll_cq(link->cq, BATCH, batch);
		for (struct ibv_wc *wc = batch; wc - batch < count; wc++) {
			if (wc->status != IBV_WC_SUCCESS) {
				on_failure(link, wc);
			} else if (wc->wr_id & ID_SEND) {
				link->finished += (bool)(wc->wr_id & ID_TICKET);
				link->has_written |= (bool)(wc->wr_id & ID_WRITE);
				link->spare_sends -=
					MIN(link->spare_sends, (uint32_t)wc->wr_id - link->retired);
				link->retired = wc->wr_id;
				link->ring_tail =
					link->ring_after[(link->retired - 1) % MSGR_SEND_DEPTH];
			} else if (!link->error) {
				on_arrival(link, wc->wr_id, wc->byte_len);
			}
		}
	} while (count == BATCH);
	if (count < 0)
		msgr_link_fail(link, -EIO);
	replenish(link);
	if (link->fillers || link->resizing == MSGR_PREPARED)
		send_fillers(link);
	if (link->windows)
		msgr_link_post_windows(link);
}

static bool can_send(struct msgr_link *link)
{
	return link->credits && !link->fillers && send_room(link);
}

/* Copies `size` bytes from the front of `parts`, and returns what is left of them. */
static struct iovec *gather(uint8_t *target, struct iovec *parts, size_t size)
{
	while (size > parts->iov_len) {
		memcpy(target, parts->iov_base, parts->iov_len);
		target += parts->iov_len;
		size -= parts++->iov_len;
	}
	memcpy(target, parts->iov_base, size);
	*parts = (struct iovec){ (uint8_t *)parts->iov_base + size, parts->iov_len - size };
	return parts;
}

ssize_t msgr_link_send(struct msgr_link *link, struct iovec *parts, size_t size)
{
	size_t done = 0;
	struct chain chain;

	if (link->generation != msgr_generation)
		return -ECHILD;
	progress(link);
	chain.count = 0;
	while (done < size && !link->error && can_send(link)) {
		size_t piece = MIN(size - done, send_room(link) - HEADER_SIZE);

		parts = gather(add_send(link, &chain, piece, 0), parts, piece);
		link->credits--;
		done += piece;
		if (chain.count == BATCH)
			post_chain(link, &chain);
	}
	post_chain(link, &chain);
	return link->error ?: (ssize_t)done;
}

struct msgr_room msgr_link_reserve(struct msgr_link *link)
{
	if (link->generation != msgr_generation)
		return (struct msgr_room){ NULL, -ECHILD };
	progress(link);
	if (link->error || !can_send(link))
		return (struct msgr_room){ NULL, link->error };
	return (struct msgr_room){ ring_next(link) + HEADER_SIZE, send_room(link) - HEADER_SIZE };
}

int msgr_link_commit(struct msgr_link *link, size_t size)
{
	struct chain chain;

	if (link->generation != msgr_generation)
		return -ECHILD;
	if (link->error || !size)
		return link->error;
	if (!can_send(link) || size > send_room(link) - HEADER_SIZE)
		return -ERANGE;
	chain.count = 0;
	add_send(link, &chain, size, 0);
	link->credits--;
	post_chain(link, &chain);
	return link->error;
}

ssize_t msgr_link_receive(struct msgr_link *link, void *buffer, size_t size)
{
	size_t done = 0;

	if (link->generation != msgr_generation)
		return -ECHILD;
	progress(link);
	if (!link->arrival_count)
		return link->error;
	while (done < size && link->arrival_count) {
		struct msgr_arrival *arrival = &link->arrivals[link->first_arrival % MSGR_MAX_SLOTS];
		size_t part = MIN(size - done, (size_t)(arrival->end - arrival->next));

		memcpy((uint8_t *)buffer + done, arrival->next, part);
		done += part;
		arrival->next += part;
		if (arrival->next == arrival->end) {
			spend(link, arrival->slot);
			link->first_arrival++;
			link->arrival_count--;
			link->owed++;
		}
	}
	replenish(link);
	return done;
}

/* Adds a WRITE for what is left of the run or of the target, whichever is less. */
static struct ibv_send_wr *add_write(struct msgr_link *link, struct chain *chain, uint32_t key,
				     const struct msgr_run *run, size_t into_run,
				     const struct msgr_target *target, size_t into_target)
{
	uint32_t size = MIN(le64toh(run->size) - into_run, le32toh(target->size) - into_target);
	struct ibv_sge piece = { le64toh(run->address) + into_run, size, key };
	struct ibv_send_wr *request = add_request(link, chain, IBV_WR_RDMA_WRITE, piece);

	request->wr.rdma.remote_addr = le64toh(target->address) + into_target;
	request->wr.rdma.rkey = le32toh(target->key);
	return request;
}

static bool targets_hold(const struct msgr_run *runs, size_t count,
			 const struct msgr_target *targets, size_t target_count, uint64_t offset)
{
	uint64_t room = 0;

	while (count)
		offset += le64toh(runs[--count].size);
	while (target_count)
		room += le32toh(targets[--target_count].size);
	return offset <= room;
}

ssize_t msgr_link_write(struct msgr_link *link, struct msgr_pin *pin, const struct msgr_run *runs,
			size_t count, const struct msgr_target *targets, size_t target_count,
			size_t offset)
{
	const struct msgr_run *end = runs + count;
	size_t done = 0, into_run = 0;
	struct chain chain;

	if (link->generation != msgr_generation)
		return -ECHILD;
	if (pin->iova != (uintptr_t)pin->mr->addr || !msgr_pin_covers(link, pin, runs, count) ||
	    !targets_hold(runs, count, targets, target_count, offset))
		return -ERANGE;
	progress(link);
	chain.count = 0;
	while (runs < end && !link->error && queue_has_room(link)) {
		struct ibv_send_wr *request;

		while (offset >= le32toh(targets->size))
			offset -= le32toh(targets++->size);
		request = add_write(link, &chain, pin->mr->lkey, runs, into_run, targets, offset);
		done += request->sg_list->length;
		offset += request->sg_list->length;
		into_run += request->sg_list->length;
		if (into_run == le64toh(runs->size)) {
			runs++;
			into_run = 0;
		}
		if (runs == end || !queue_has_room(link)) {
			make_signalled(link, request, ID_TICKET | ID_WRITE);
			link->issued++;
		}
		if (chain.count == BATCH)
			post_chain(link, &chain);
	}
	post_chain(link, &chain);
	/* Part of a chain may be live, and this ticket never finishes. */
	link->issued += link->error && done;
	return link->error ?: (ssize_t)done;
}

uint64_t msgr_link_ticket(struct msgr_link *link)
{
	return link->issued;
}

bool msgr_link_has_finished(struct msgr_link *link, uint64_t ticket)
{
	if (link->finished < ticket && link->generation == msgr_generation)
		progress(link);
	link->watched = link->finished < ticket ? ticket : 0;
	return !link->watched;
}

int msgr_link_error(struct msgr_link *link)
{
	if (link->generation != msgr_generation)
		return -ECHILD;
	progress(link);
	return link->error;
}

static bool is_ready(struct msgr_link *link, bool to_write)
{
	progress(link);
	if (link->error || to_write)
		return link->error || can_send(link);
	return link->arrival_count || (link->watched && link->finished >= link->watched);
}

/*
 * `armed` stays set until the event has been taken from the descriptor. So while it is set, either
 * the descriptor is readable or the next completion makes it so, whoever polls that completion.
 */
bool msgr_link_ready_or_arm(struct msgr_link *link, bool to_write)
{
	int error;

	if (link->generation != msgr_generation || is_ready(link, to_write))
		return true;
	if (link->armed)
		return false;
	error = link->ops->req_notify_cq(link->cq, 0);
	if (error)
		msgr_link_fail(link, error > 0 ? -error : error);
	link->armed = true;
	/* A completion that landed just before the arming raises no event. */
	return is_ready(link, to_write);
}

void msgr_link_woken(struct msgr_link *link)
{
	struct ibv_cq *cq;
	void *context;

	if (link->generation != msgr_generation)
		return;
	if (!msgr_ibv.get_cq_event(link->channel, &cq, &context)) {
		msgr_ibv.ack_cq_events(cq, 1);
		link->armed = false;
	} else if (errno != EAGAIN && errno != EINTR) {
		msgr_link_fail(link, msgr_errno());
	}
}

struct msgr_completion msgr_link_failure(struct msgr_link *link)
{
	return link->failure;
}
