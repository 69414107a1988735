//! NVIDIA's run-time compiler, loaded from wherever the user has it.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use anyhow::{Result, anyhow, ensure};
use libloading::Library;

use super::search::{Search, open};

const SEARCH: Search = Search { variable: "TOKMILL_NVRTC", package: "nvidia/cu13/lib", file: "libnvrtc.so.13" };

type Handle = *mut c_void;
type Strings = *const *const c_char;

pub struct Nvrtc {
    library: Library,
    _builtins: Option<Library>,
    pub version: (c_int, c_int),
}

/// Calls an NVRTC function, given its C parameters, and yields its status.
macro_rules! call {
    ($library:expr, $name:literal, $($argument:expr => $type:ty),*) => {
        // SAFETY: the types are those of nvrtc.h, and every pointer outlives the call.
        unsafe { $library.get::<unsafe extern "C" fn($($type),*) -> c_int>($name)?($($argument),*) }
    };
}

impl Nvrtc {
    pub fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Nvrtc>> = OnceLock::new();
        LOADED.get_or_init(Self::load).as_ref().map_err(|error| anyhow!("{error:#}"))
    }

    fn load() -> Result<Self> {
        let (library, path) = SEARCH.open().map_err(|error| anyhow!("NVIDIA's run-time compiler {error}"))?;
        let mut version = (0, 0);
        call!(library, "nvrtcVersion", &mut version.0 => *mut c_int, &mut version.1 => *mut c_int);
        // NVRTC asks for this by name, which finds the copy beside it only if that is already loaded.
        let _builtins = open(&path.with_file_name(format!("libnvrtc-builtins.so.{}.{}", version.0, version.1)));
        Ok(Self { library, _builtins, version })
    }

    /// Returns the machine code and the compiler's remarks.
    pub fn compile(&self, source: &str, headers: &[(&str, String)], options: &[String]) -> Result<(Vec<u8>, String)> {
        let strings = |texts: Vec<&str>| texts.into_iter().map(CString::new).collect::<Result<Vec<_>, _>>();
        let pointers = |texts: &[CString]| texts.iter().map(|text| text.as_ptr()).collect::<Vec<_>>();
        let names = strings(headers.iter().map(|header| header.0).collect())?;
        let texts = strings(headers.iter().map(|header| header.1.as_str()).collect())?;
        let options = strings(options.iter().map(String::as_str).collect())?;
        let (source, names, texts, options) =
            (CString::new(source)?, pointers(&names), pointers(&texts), pointers(&options));

        let (library, mut program, mut size) = (&self.library, null_mut(), 0);
        let status = call!(
            library, "nvrtcCreateProgram", &mut program => *mut Handle, source.as_ptr() => *const c_char,
            c"kernel.cu".as_ptr() => *const c_char, names.len() as c_int => c_int, texts.as_ptr() => Strings,
            names.as_ptr() => Strings
        );
        ensure!(status == 0, "nvrtcCreateProgram failed with status {status}");
        let status = call!(
            library, "nvrtcCompileProgram", program => Handle, options.len() as c_int => c_int,
            options.as_ptr() => Strings
        );
        call!(library, "nvrtcGetProgramLogSize", program => Handle, &mut size => *mut usize);
        let mut log = vec![0u8; size];
        call!(library, "nvrtcGetProgramLog", program => Handle, log.as_mut_ptr() => *mut u8);
        let log = String::from_utf8_lossy(&log).trim_end_matches('\0').to_owned();
        call!(library, "nvrtcGetCUBINSize", program => Handle, &mut size => *mut usize);
        let mut cubin = vec![0u8; size];
        if status == 0 {
            call!(library, "nvrtcGetCUBIN", program => Handle, cubin.as_mut_ptr() => *mut u8);
        }
        call!(library, "nvrtcDestroyProgram", &mut program => *mut Handle);
        ensure!(status == 0, "NVRTC failed with status {status}:\n{log}");
        Ok((cubin, log))
    }
}
