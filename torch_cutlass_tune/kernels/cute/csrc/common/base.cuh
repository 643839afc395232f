// CUTLASS's headers. After these, the generated source declares `Params`, the kernel's argument.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>

// NVRTC has no offsetof that gives a constant.
#define OFFSET_OF(Type, member) __INTADDR__(&((Type*)0)->member)
