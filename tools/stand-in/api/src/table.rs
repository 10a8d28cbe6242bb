//! Declaring a table of C functions that is filled from a loaded library.

/// A struct with one function pointer for each symbol. `load` fails if any is missing.
macro_rules! function_table {
    ($(#[$doc:meta])* $vis:vis struct $table:ident {
        $(fn $name:ident($($ty:ty),* $(,)?) $(-> $ret:ty)?;)*
    }) => {
        $(#[$doc])*
        #[allow(non_snake_case)]
        #[derive(Clone, Copy)]
        $vis struct $table {
            $(pub $name: unsafe extern "C" fn($($ty),*) $(-> $ret)?,)*
        }

        impl $table {
            pub(crate) fn load(
                library: &'static libloading::Library,
            ) -> std::result::Result<Self, libloading::Error> {
                // SAFETY: each type is the symbol's C declaration, and the library stays loaded.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name))?,)* }) }
            }
        }
    };
}
