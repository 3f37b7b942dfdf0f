#include "bytes.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/uio.h>

static ssize_t outcome(ssize_t moved)
{
	if (moved >= 0)
		return moved;
	return errno == EAGAIN || errno == EINTR ? 0 : -errno;
}

ssize_t msgr_socket_send(int fd, const void *head, size_t head_size, const void *body,
			 size_t body_size)
{
	struct iovec parts[] = { { (void *)head, head_size }, { (void *)body, body_size } };
	struct msghdr message = { .msg_iov = parts, .msg_iovlen = 2 };
	char whole[1024];

	/* For so little, copying is cheaper than having the kernel fetch the vector. */
	if (head_size + body_size <= sizeof(whole)) {
		memcpy(whole, head, head_size);
		memcpy(whole + head_size, body, body_size);
		return outcome(send(fd, whole, head_size + body_size, MSG_DONTWAIT | MSG_NOSIGNAL));
	}
	return outcome(sendmsg(fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL));
}

ssize_t msgr_socket_receive(int fd, void *buffer, size_t size)
{
	ssize_t moved = recv(fd, buffer, size, MSG_DONTWAIT);

	return moved == 0 && size ? -ESHUTDOWN : outcome(moved);
}
