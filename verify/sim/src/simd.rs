//! Lets loops over lanes use the host's wide vectors, which a portable build may not assume.

/// A pointer to the given function, compiled for AVX2 and FMA if the host has them.
macro_rules! vectorized {
    (fn($($arg:ident: $ty:ty),*) $(-> $result:ty)? $body:block) => {{
        fn portable($($arg: $ty),*) $(-> $result)? $body
        let chosen: fn($($ty),*) $(-> $result)? = portable;
        #[cfg(target_arch = "x86_64")]
        let chosen = {
            #[target_feature(enable = "avx2,fma")]
            fn wide($($arg: $ty),*) $(-> $result)? $body
            fn detected($($arg: $ty),*) $(-> $result)? {
                // SAFETY: this is chosen only where the host has both features.
                unsafe { wide($($arg),*) }
            }
            let present = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
            if present { detected } else { chosen }
        };
        chosen
    }};
}
