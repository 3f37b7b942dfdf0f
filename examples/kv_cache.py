"""A decoder has a prefill worker fill pages of its KV cache, by RPC with a handle as an argument.

python examples/kv_cache.py    # it needs numpy
"""

import numpy as np
import trio

import messenger

PAGES, PAGE_SHAPE = 512, (2, 16, 4, 128)  # keys and values, tokens, heads, dimensions
PAGE = np.empty(PAGE_SHAPE, np.float16).nbytes


async def prefill_worker(m: messenger.Messenger) -> None:
    cache = np.zeros((PAGES, *PAGE_SHAPE), np.float16)
    free, service = list(range(PAGES)), messenger.rpc.Service()

    @service.method
    async def prefill(prompt: list[int], into: messenger.RemoteRegion, pages: list[int]) -> None:
        mine = np.array([free.pop() for _ in prompt])
        try:
            cache[mine] = np.reshape(prompt, (-1, 1, 1, 1, 1))  # a model would compute these
            await into.write(region, np.array(pages) * PAGE, mine * PAGE, PAGE)
        finally:
            free.extend(mine)  # however the write ended, it no longer reads them

    with m.register(cache) as region:
        await messenger.rpc.serve(m, service)


async def decode(m: messenger.Messenger, address: str) -> None:
    cache = np.zeros((PAGES, *PAGE_SHAPE), np.float16)
    prompt, pages = [101, 202, 303], [400, 7, 93]
    connection = await m.connect(address)
    with m.register(cache) as region:
        async with messenger.rpc.open_client(connection) as client:
            # If the deadline passes, the share ends too, so the pages are safe to use again.
            with trio.fail_after(5):
                async with connection.share(region, "w") as handle:
                    await client.call("prefill", prompt, handle, pages)
    for page in np.flatnonzero(cache.any(axis=(1, 2, 3, 4))):
        print("page", page, "holds", np.unique(cache[page]))


async def main() -> None:
    async with (
        messenger.open_messenger("prefill", listen="127.0.0.1:0") as prefill,
        messenger.open_messenger("decoder") as decoder,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(prefill_worker, prefill)
        await decode(decoder, prefill.address)
        nursery.cancel_scope.cancel()


if __name__ == "__main__":
    trio.run(main)
