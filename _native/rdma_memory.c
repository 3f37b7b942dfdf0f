/*
 * Protection domains, pinned memory, and the windows through which it is lent.
 *
 * - A type 2 window answers only on the queue pair that bound it. So on a card that has them, all
 *   links share one domain, in which no pin has remote access of its own.
 * - On any other card each link has a domain to itself, and a writable pin is the loan.
 * - Binding and invalidating are work requests. They wait in `queue` until the send queue has room,
 *   and a window is free again once its invalidation is posted, since requests run in order.
 * - Each bind changes the window's key, so a late WRITE fails and does not land in a later loan.
 */
#include <endian.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "rdma_private.h"

static bool try_window(struct msgr_domain *domain)
{
	struct ibv_context_ops *ops = &domain->device->context->ops;
	unsigned int flags = domain->device->attr.device_cap_flags;
	struct ibv_mw *mw;

	/* irdma has type 2 and sets neither of its flags, so the only way to know is to ask for one. */
	if (!(flags & IBV_DEVICE_MEM_WINDOW) || !ops->alloc_mw)
		return false;
	mw = ops->alloc_mw(domain->pd, IBV_MW_TYPE_2);
	if (mw)
		ops->dealloc_mw(mw);
	return mw;
}

static struct msgr_domain *create_domain(struct msgr_device *device, bool relaxed_ordering)
{
	struct msgr_domain *domain = calloc(1, sizeof(*domain));

	if (!domain)
		return NULL;
	domain->pd = msgr_ibv.alloc_pd(device->context);
	if (!domain->pd) {
		free(domain);
		return NULL;
	}
	device->references++;
	domain->device = device;
	domain->access = relaxed_ordering ? IBV_ACCESS_RELAXED_ORDERING : 0;
	domain->has_windows = try_window(domain);
	return domain;
}

int msgr_domain_get(struct msgr_device *device, bool relaxed_ordering, struct msgr_domain **result)
{
	struct msgr_domain *domain;
	int error = 0;

	pthread_mutex_lock(&device->lock);
	domain = device->shared ?: create_domain(device, relaxed_ordering);
	if (!domain) {
		error = msgr_errno();
	} else {
		domain->references++;
		if (domain->has_windows)
			device->shared = domain;
	}
	pthread_mutex_unlock(&device->lock);
	*result = domain;
	return error;
}

void msgr_domain_hold(struct msgr_domain *domain)
{
	domain->references++;
}

void msgr_domain_put(struct msgr_domain *domain)
{
	struct msgr_device *device = domain->device;
	bool is_last;

	if (device->generation != msgr_generation)
		return;
	pthread_mutex_lock(&device->lock);
	is_last = !--domain->references;
	if (is_last && device->shared == domain)
		device->shared = NULL;
	pthread_mutex_unlock(&device->lock);
	if (!is_last)
		return;
	msgr_ibv.dealloc_pd(domain->pd);
	free(domain);
	msgr_device_put(device);
}

bool msgr_domain_has_windows(struct msgr_domain *domain)
{
	return domain->has_windows;
}

struct ibv_mr *msgr_register(struct msgr_domain *domain, void *address, size_t size, uint64_t iova,
			     unsigned int access)
{
	return msgr_ibv.reg_mr_iova2(domain->pd, address, size, iova, access | domain->access);
}

/* Unless the kernel copies pinned pages, they are hidden from a child, neighbours and all. */
static bool is_safe_to_pin(uintptr_t address, size_t size)
{
	if (msgr_fork_support == IBV_FORK_UNNEEDED)
		return true;
	return msgr_fork_support == IBV_FORK_ENABLED && (address | size) % sysconf(_SC_PAGESIZE) == 0;
}

/* Before rdma-core 51, anyone's ibv_fork_init hides them even so, and the status does not tell. */
static void show_to_children(uintptr_t address, size_t size)
{
	uintptr_t skip = address % sysconf(_SC_PAGESIZE);

	if (msgr_fork_support == IBV_FORK_UNNEEDED)
		madvise((void *)(address - skip), size + skip, MADV_DOFORK);
}

/*
 * A card may give a new region the key of one just freed, and a late WRITE would then land in it.
 * So each gets addresses of its own. mlx4_ib_reg_user_mr chooses pages of up to 2 GiB by the real
 * address, so the two must agree within such a page.
 */
static uint64_t next_iova(struct msgr_domain *domain, uintptr_t address, size_t size)
{
	const uint64_t page = 1ull << 31, span = 1ull << 46;
	uint64_t start = span + domain->lent % span + address % page;

	domain->lent += (size / page + 2) * page;
	return start;
}

int msgr_pin_create(struct msgr_domain *domain, uintptr_t address, size_t size, bool writable,
		    struct msgr_pin **result)
{
	bool is_loan = writable && !domain->has_windows;
	unsigned int access = 0;
	struct msgr_pin *pin;

	if (domain->device->generation != msgr_generation)
		return -ECHILD;
	if (!is_safe_to_pin(address, size))
		return -EOPNOTSUPP;
	pin = malloc(sizeof(*pin));
	if (!pin)
		return -ENOMEM;
	if (writable)
		access = IBV_ACCESS_LOCAL_WRITE | (is_loan ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_MW_BIND);
	*pin = (struct msgr_pin){ .domain = domain, .iova = address, .writable = writable };
	if (is_loan && !msgr_is_iwarp(domain->device)) /* siw ignores the iova */
		pin->iova = next_iova(domain, address, size);
	errno = 0;
	pin->mr = msgr_register(domain, (void *)address, size, pin->iova, access);
	if (!pin->mr) {
		int error = msgr_errno();

		free(pin);
		return error;
	}
	show_to_children(address, size);
	msgr_domain_hold(domain);
	*result = pin;
	return 0;
}

int msgr_pin_free(struct msgr_pin *pin)
{
	int error;

	if (pin->domain->device->generation != msgr_generation)
		return 0;
	error = msgr_ibv.dereg_mr(pin->mr);
	msgr_domain_put(pin->domain);
	free(pin);
	return -error;
}

bool msgr_pin_covers(const struct msgr_link *link, const struct msgr_pin *pin,
		     const struct msgr_run *runs, size_t count)
{
	for (const struct msgr_run *run = runs; run < runs + count; run++) {
		uint64_t start = le64toh(run->address) - (uintptr_t)pin->mr->addr;

		/* Some cards read a length of 0 as 2 GiB. */
		if (!run->size || start > pin->mr->length ||
		    le64toh(run->size) > pin->mr->length - start)
			return false;
	}
	return pin->domain == link->domain;
}

/* Each new window costs a firmware command, once in the link's life. */
static int reserve_windows(struct msgr_link *link, size_t count)
{
	struct msgr_windows *table = link->windows ?: (link->windows = calloc(1, sizeof(*table)));

	if (!table)
		return -ENOMEM;
	if (count > table->free_count + MSGR_MAX_WINDOWS - table->count)
		return -ENOSPC;
	while (table->free_count < count) {
		struct msgr_window *window = &table->all[table->count];

		window->mw = link->ops->alloc_mw(link->domain->pd, IBV_MW_TYPE_2);
		if (!window->mw)
			return msgr_errno();
		window->key = window->former_key = window->mw->rkey;
		table->free[table->free_count++] = window;
		table->count++;
	}
	return 0;
}

/* The last request of a loan takes a ticket. */
static void enqueue(struct msgr_link *link, struct msgr_window *window, int opcode)
{
	struct msgr_windows *table = link->windows;

	table->queue[table->tail++ % ARRAY_SIZE(table->queue)] =
		(struct msgr_window_request){ window, opcode, !window->next };
	link->issued += !window->next;
}

/* The list that this returns lasts until requests are next posted. */
static struct msgr_window **bind_windows(struct msgr_link *link, struct msgr_pin *pin,
					 const struct msgr_run *runs, size_t count)
{
	struct msgr_windows *table = link->windows;
	struct msgr_window **taken = &table->free[table->free_count -= count];

	for (size_t i = 0; i < count; i++) {
		struct msgr_window *window = taken[i];

		window->key = (window->key & ~0xffu) | ((window->key + 1) & 0xff);
		window->bind = (struct ibv_mw_bind_info){ pin->mr, le64toh(runs[i].address),
							  le64toh(runs[i].size),
							  IBV_ACCESS_REMOTE_WRITE };
		window->next = i + 1 < count ? taken[i + 1] : NULL;
		window->closed_by = UINT64_MAX;
		enqueue(link, window, IBV_WR_BIND_MW);
	}
	return taken;
}

/* mlx5 takes no window of over 2 GiB, so the runs that begin in one GiB of a pin share a window. */
static uint64_t stripe_of(const struct msgr_pin *pin, uint64_t address)
{
	return (address - (uintptr_t)pin->mr->addr) >> 30;
}

static size_t find_span(const struct msgr_pin *pin, const struct msgr_run *spans, size_t count,
			const struct msgr_run *run)
{
	size_t i = 0;

	while (i < count &&
	       stripe_of(pin, le64toh(spans[i].address)) != stripe_of(pin, le64toh(run->address)))
		i++;
	return i;
}

/* Returns how many spans cover the runs, which is at most `count`. */
static size_t make_spans(const struct msgr_pin *pin, const struct msgr_run *runs, size_t count,
			 struct msgr_run *spans)
{
	size_t made = 0;

	for (const struct msgr_run *run = runs; run < runs + count; run++) {
		struct msgr_run *span = &spans[find_span(pin, spans, made, run)];
		uint64_t start = le64toh(run->address), end = start + le64toh(run->size);

		if (span == &spans[made]) {
			made++;
		} else {
			start = MIN(start, le64toh(span->address));
			end = MAX(end, le64toh(span->address) + le64toh(span->size));
		}
		*span = (struct msgr_run){ htole64(start), htole64(end - start) };
	}
	return made;
}

int msgr_link_lend(struct msgr_link *link, struct msgr_pin *pin, const struct msgr_run *runs,
		   size_t count, bool with_gaps, struct msgr_target *targets,
		   struct msgr_window **loan)
{
	struct msgr_run spans[MSGR_MAX_WINDOWS];
	struct msgr_window **windows = NULL;
	size_t needed = count;

	if (link->generation != msgr_generation)
		return -ECHILD;
	if (link->error)
		return link->error;
	if (!count || !pin->writable || !msgr_pin_covers(link, pin, runs, count))
		return -ERANGE;
	if (link->domain->has_windows) {
		int error;

		if (with_gaps && count <= MSGR_MAX_WINDOWS)
			needed = make_spans(pin, runs, count, spans);
		error = reserve_windows(link, needed);
		if (error)
			return error;
		windows = bind_windows(link, pin, with_gaps ? spans : runs, needed);
	}
	*loan = windows ? windows[0] : NULL;
	for (size_t i = 0; i < count; i++) {
		uint64_t address = le64toh(runs[i].address) - (uintptr_t)pin->mr->addr + pin->iova;
		uint32_t key = pin->mr->rkey;

		if (windows)
			key = windows[with_gaps ? find_span(pin, spans, needed, &runs[i]) : i]->key;
		targets[i] = (struct msgr_target){ htole64(address), htole32(key),
						   htole32(le64toh(runs[i].size)) };
	}
	link->loans++;
	msgr_link_post_windows(link);
	return 0;
}

void msgr_link_take_back(struct msgr_link *link, struct msgr_window *loan)
{
	uint64_t ticket = link->issued + 1;

	if (link->generation != msgr_generation)
		return;
	for (struct msgr_window *window = loan; window; window = window->next) {
		window->closed_by = ticket;
		enqueue(link, window, IBV_WR_LOCAL_INV);
	}
	link->loans--;
	msgr_link_post_windows(link);
}

void msgr_link_free_windows(struct msgr_link *link, bool all)
{
	for (uint32_t i = 0; link->windows && i < link->windows->count; i++) {
		struct msgr_window *window = &link->windows->all[i];

		if (window->mw && (all || window->closed_by > link->finished)) {
			link->ops->dealloc_mw(window->mw);
			window->mw = NULL;
		}
	}
}
