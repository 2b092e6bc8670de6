use crate::console::Console;
use gemmc_harness::{Error, NamedDevice, Result};
use gemmc_runtime::{Device, DeviceInfo};
use serde_json::json;

#[derive(clap::Args)]
pub struct Args {
    /// One JSON line for each kind of device
    #[arg(long)]
    json: bool,
}

pub fn execute(args: &Args, console: &Console) -> Result<()> {
    for (kind, opened) in NamedDevice::all() {
        match (&opened, args.json) {
            (_, false) => console.print(line(kind, &opened)),
            (Ok(device), true) => {
                let info = device.info();
                console.print_json(&json!({
                    "device": kind, "available": true, "name": info.name, "driver": info.driver,
                    "archs": info.archs, "processors": info.processors,
                }))
            }
            (Err(error), true) => console
                .print_json(&json!({"device": kind, "available": false, "reason": reason(error)})),
        }
    }
    Ok(())
}

pub fn line(kind: &str, opened: &Result<Device>) -> String {
    match opened.as_ref().map(Device::info) {
        Ok(DeviceInfo { name, driver, archs, .. }) => {
            format!("{kind:12} {name} (driver {driver}), runs {}", archs.join(", "))
        }
        Err(error) => format!("{kind:12} not available: {}", reason(error)),
    }
}

fn reason(error: &Error) -> String {
    match error {
        Error::Runtime(error) => error.reason(),
        other => other.to_string(),
    }
}
