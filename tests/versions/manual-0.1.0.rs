//! What the manual and the examples of 0.1.0 show of the untyped interface. `.ci/checks.d/install`
//! builds this outside the workspace, where nothing turns on the feature `internals`.

#![allow(dead_code)]

use gemmc::runtime::bundle::{self, Archive, RepackedBytes, Storage};
use gemmc::runtime::vulkan::{self, Adopted, Support};
use gemmc::runtime::{Args, Kernel, Operand, Repacked};
use gemmc::{Buffer, Device, Region, View, Workspace, cuda};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

fn launch(device: &Device, [x, w, y]: [&Buffer; 3]) -> Result {
    let linear = Kernel::from_archive(device, &Archive::read("kernels.bundle")?, "linear<q4_k>")?;
    let dims = &linear.dims(&[("M", 1), ("N", 256), ("K", 256)])?;
    let _ = Workspace::new(device, linear.chooser().workspace_bound(dims)?)?;
    let workspace = device.alloc(linear.workspace_bytes(&dims[..])?)?;
    let params = &[Operand::Dense(x.view()), Operand::Packed(&[w.view().settled()])];
    let args: Args = Args { dims, params, result: y.view(), workspace: Some(workspace.view()) };
    device.record(|stream| linear.launch(stream, &args))?.replay()?;
    Ok(linear.launch(&device.stream(), &args)?)
}

fn repack(device: &Device, source: bundle::Kernel, declared: &Buffer) -> Result {
    let (kernel, shape) = (Kernel::load(device, source)?, &[256, 256]);
    if let Storage::Packed { repacked: true, .. } = kernel.signature().params[1].storage {
        let cached = kernel.repack_on_host("w", shape, &[&declared.to_vec()?])?.to_bytes();
        kernel.unpack("w", &Repacked::upload(device, &RepackedBytes::from_bytes(&cached)?)?)?;
        kernel.repack("w", shape, &[declared.view()])?;
    }
    Ok(())
}

fn adopt(support: Support, adopted: Adopted) {
    let _ = (support.extensions(), support.feature_names(), support.enabler());
    let _ = (adopted.support, Support::query, vulkan::adopt, vulkan::stream, vulkan::view);
    let _ = (vulkan::export_pipelines, vulkan::import_pipelines, cuda::adopt_raw_stream);
    let _ = (View::from_raw, Region { object: 0, offset: 0, bytes: 0 });
}

fn main() {}
