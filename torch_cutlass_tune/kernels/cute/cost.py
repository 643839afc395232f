def estimate_us(kernel, swizzle, raster, problem, gpu):
    c = kernel.clusters(problem, gpu.sms)
    return (
        -(-kernel.items(problem) // c)
        * (
            kernel.tile_m * kernel.tile_n / 32
            + 2 * (kernel.tile_m / kernel.cluster_n + kernel.tile_n / kernel.cluster_m) * 0.3
            + 40
        )
        * (problem.k / 64 + (1 if kernel.pingpong else 3))
        / 1700
    )
