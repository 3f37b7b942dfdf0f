/* Loads libibverbs at run time. It stays for the life of the process. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "rdma_private.h"

struct msgr_verbs msgr_ibv;
int msgr_fork_support;
unsigned int msgr_generation;

static char load_error[256];

/* Many of these also exist as version 1.0, with other structures, so each is asked for exactly. */
#define VERB(name, version) { "ibv_" #name, "IBVERBS_" version, &msgr_ibv.name }

static const struct msgr_symbol verbs[] = {
	VERB(get_device_list, "1.1"),
	VERB(free_device_list, "1.1"),
	VERB(get_sysfs_path, "1.0"),
	VERB(open_device, "1.1"),
	VERB(close_device, "1.1"),
	VERB(query_device, "1.1"),
	VERB(query_port, "1.1"),
	VERB(query_pkey, "1.1"),
	{ "_ibv_query_gid_table", "IBVERBS_1.11", &msgr_ibv.query_gid_table },
	VERB(get_async_event, "1.1"),
	VERB(ack_async_event, "1.1"),
	VERB(event_type_str, "1.1"),
	VERB(wc_status_str, "1.1"),
	VERB(alloc_pd, "1.1"),
	VERB(dealloc_pd, "1.1"),
	VERB(reg_mr_iova2, "1.8"),
	VERB(dereg_mr, "1.1"),
	VERB(create_comp_channel, "1.0"),
	VERB(destroy_comp_channel, "1.0"),
	VERB(create_cq, "1.1"),
	VERB(destroy_cq, "1.1"),
	VERB(get_cq_event, "1.1"),
	VERB(ack_cq_events, "1.1"),
	VERB(create_qp, "1.1"),
	VERB(modify_qp, "1.1"),
	VERB(destroy_qp, "1.1"),
	VERB(fork_init, "1.1"),
};

const char *msgr_resolve(void *library, const struct msgr_symbol *symbols, size_t count)
{
	for (size_t i = 0; i < count; i++) {
#ifdef __GLIBC__
		void *address = dlvsym(library, symbols[i].name, symbols[i].version);
#else
		void *address = dlsym(library, symbols[i].name); /* musl knows only the default */
#endif
		if (!address)
			return symbols[i].name;
		memcpy(symbols[i].target, &address, sizeof(address));
	}
	return NULL;
}

int msgr_set_nonblocking(int fd)
{
	int flags = fcntl(fd, F_GETFL);

	return flags < 0 || fcntl(fd, F_SETFL, flags | O_NONBLOCK) ? -errno : 0;
}

static void next_generation(void)
{
	msgr_generation++;
}

static void prepare_for_forks(void *library)
{
	int (*status)(void);
	const struct msgr_symbol since_35 = { "ibv_is_fork_initialized", "IBVERBS_1.13", &status };

	msgr_fork_support = msgr_resolve(library, &since_35, 1) ? IBV_FORK_DISABLED : status();
	if (msgr_fork_support == IBV_FORK_DISABLED && !msgr_ibv.fork_init())
		msgr_fork_support = IBV_FORK_ENABLED;
	pthread_atfork(NULL, NULL, next_generation);
}

static void load(void)
{
	void *library = dlopen("libibverbs.so.1", RTLD_NOW);
	const char *missing;

	if (!library) {
		snprintf(load_error, sizeof(load_error), "%s", dlerror());
		return;
	}
	missing = msgr_resolve(library, verbs, ARRAY_SIZE(verbs));
	if (missing) {
		snprintf(load_error, sizeof(load_error),
			 "it lacks %s, so is older than rdma-core 32", missing);
		return;
	}
	prepare_for_forks(library);
}

const char *msgr_verbs_load(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, load);
	return load_error[0] ? load_error : NULL;
}

const char *msgr_verbs_sysfs(void)
{
	return msgr_ibv.get_sysfs_path();
}
