//! The loops, written so that the compiler turns them into vector code.

use super::Combine;
use super::arithmetic::Binary;
use half::f16;
use zerocopy::FromBytes;

/// `to = combine(left, right)`, for the whole elements in `bytes` bytes.
///
/// # Safety
/// All three must be valid for `bytes` bytes. They need no alignment, and `to` may be the same as
/// either operand.
#[inline(always)]
pub unsafe fn elementwise<T: Copy + FromBytes>(
    left: *const u8,
    right: *const u8,
    to: *mut u8,
    bytes: usize,
    combine: impl Fn(T, T) -> T,
) {
    let (left, right, to) = (left.cast::<T>(), right.cast::<T>(), to.cast::<T>());
    let count = bytes.checked_div(size_of::<T>()).unwrap_or(0);
    // SAFETY: every access is to the first `count` elements, and any bytes are a valid `T`.
    let each = |left: *const T, right: *const T, to: *mut T| unsafe {
        for at in 0..count {
            let (left, right) = (left.add(at).read_unaligned(), right.add(at).read_unaligned());
            to.add(at).write_unaligned(combine(left, right));
        }
    };
    // The compiler guards its vector loop against overlap, so it must see where two are the same.
    match (core::ptr::eq(left, to), core::ptr::eq(right, to)) {
        (true, _) => each(to, right, to),
        (_, true) => each(left, to, to),
        _ => each(left, right, to),
    }
}

#[cfg(target_arch = "x86_64")]
cpufeatures::new!(has_avx2, "avx2");

/// `cpufeatures` does not know this one, and asking the processor is slow under a hypervisor.
#[cfg(target_arch = "x86_64")]
fn has_f16c() -> bool {
    use core::sync::atomic::{AtomicU32, Ordering::Relaxed};
    static FEATURES: AtomicU32 = AtomicU32::new(0);
    if FEATURES.load(Relaxed) == 0 {
        #[allow(unused_unsafe, reason = "older compilers need it")]
        // SAFETY: every x86-64 processor has this leaf.
        FEATURES.store(unsafe { core::arch::x86_64::__cpuid(1) }.ecx, Relaxed);
    }
    FEATURES.load(Relaxed) >> 29 & 1 == 1
}

#[inline]
pub(super) fn combine<T: Copy + FromBytes, B: Binary<T>>() -> Combine {
    #[cfg(target_arch = "x86_64")]
    if has_avx2::get() {
        #[target_feature(enable = "avx2")]
        unsafe fn avx2<T: Copy + FromBytes, B: Binary<T>>(
            _: *const (),
            left: *const u8,
            right: *const u8,
            to: *mut u8,
            bytes: usize,
        ) -> bool {
            // SAFETY: the contract of `Kernel::apply`.
            unsafe { elementwise(left, right, to, bytes, B::apply) };
            true
        }
        return avx2::<T, B>;
    }
    |_, left, right, to, bytes| {
        // SAFETY: the contract of `Kernel::apply`.
        unsafe { elementwise(left, right, to, bytes, B::apply) };
        true
    }
}

/// The compiler does not use the processor's conversions by itself.
#[inline]
pub(super) fn combine_f16<B: Binary<f16> + Binary<f32>>() -> Combine {
    #[cfg(target_arch = "x86_64")]
    {
        use core::arch::x86_64::*;

        #[target_feature(enable = "avx2,f16c")]
        unsafe fn f16c<B: Binary<f16> + Binary<f32>>(
            _: *const (),
            left: *const u8,
            right: *const u8,
            to: *mut u8,
            bytes: usize,
        ) -> bool {
            let eight = |left: __m128i, right: __m128i| {
                let [left, right]: [[f32; 8]; 2] =
                    zerocopy::transmute!([_mm256_cvtph_ps(left), _mm256_cvtph_ps(right)]);
                let wide: [f32; 8] = core::array::from_fn(|lane| B::apply(left[lane], right[lane]));
                _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(zerocopy::transmute!(wide))
            };
            let done = bytes - bytes % size_of::<__m128i>();
            // SAFETY: the contract of `Kernel::apply`; the two parts make up its bytes.
            unsafe {
                elementwise(left, right, to, done, eight);
                let (left, right, to) = (left.add(done), right.add(done), to.add(done));
                elementwise::<f16>(left, right, to, bytes - done, B::apply);
            }
            true
        }

        if has_avx2::get() && has_f16c() {
            return f16c::<B>;
        }
    }
    combine::<f16, B>()
}
