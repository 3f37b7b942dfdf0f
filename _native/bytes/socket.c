#include "bytes.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>

static ssize_t outcome(ssize_t moved)
{
	if (moved >= 0)
		return moved;
	return errno == EAGAIN || errno == EINTR ? 0 : -errno;
}

ssize_t msgr_socket_send(int fd, struct iovec *parts, size_t count, size_t size)
{
	struct msghdr message = { .msg_iov = parts, .msg_iovlen = count };
	char whole[1024], *end = whole;

	if (size > sizeof(whole))
		return outcome(sendmsg(fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL));
	/* For so little, copying is cheaper than having the kernel fetch the vector. */
	for (size_t i = 0; i < count; end += parts[i++].iov_len)
		memcpy(end, parts[i].iov_base, parts[i].iov_len);
	return outcome(send(fd, whole, size, MSG_DONTWAIT | MSG_NOSIGNAL));
}

ssize_t msgr_socket_receive(int fd, void *buffer, size_t size)
{
	ssize_t moved = recv(fd, buffer, size, MSG_DONTWAIT);

	return moved == 0 && size ? -ESHUTDOWN : outcome(moved);
}
