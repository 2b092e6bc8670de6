//! Creates an instance and a device, for a caller who has none.

use super::{Adopted, Checked, Support, Vulkan, unavailable};
use crate::{Device, Error, Result};
use ash::{ext, khr, vk};
use gemmc_bundle::Feature;
use std::ffi::{CStr, c_void};
use std::sync::{Mutex, OnceLock, PoisonError};

const VALIDATION_LAYER: &CStr = c"VK_LAYER_KHRONOS_validation";

/// An instance and a device that the runtime made, and so must destroy.
pub struct Owned {
    instance: ash::Instance,
    device: Option<ash::Device>,
    messenger: Option<(ext::debug_utils::Instance, vk::DebugUtilsMessengerEXT)>,
    /// Boxed, since the messenger holds its address.
    complaints: Box<Mutex<Vec<String>>>,
}

impl Owned {
    /// Fails with what the validation layers have said since the last call.
    pub fn check_validation(&self) -> Result<()> {
        let mut complaints = self.complaints.lock().unwrap_or_else(PoisonError::into_inner);
        match std::mem::take(&mut *complaints) {
            all if all.is_empty() => Ok(()),
            all => Err(Error::driver("Vulkan validation", all.join("\n"))),
        }
    }

    fn listen(&mut self, entry: &ash::Entry) -> Result<()> {
        type Severity = vk::DebugUtilsMessageSeverityFlagsEXT;
        let utils = ext::debug_utils::Instance::new(entry, &self.instance);
        let info = vk::DebugUtilsMessengerCreateInfoEXT::default()
            .message_severity(Severity::WARNING | Severity::ERROR)
            .message_type(vk::DebugUtilsMessageTypeFlagsEXT::VALIDATION)
            .pfn_user_callback(Some(note_complaint))
            .user_data(std::ptr::from_ref(&*self.complaints).cast_mut().cast());
        // SAFETY: the extension is on, and the messenger is destroyed before `complaints`.
        let messenger = unsafe { utils.create_debug_utils_messenger(&info, None) };
        self.messenger = Some((utils, messenger.checked("vkCreateDebugUtilsMessengerEXT")?));
        Ok(())
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: whatever was made from these handles holds the context that holds this.
        unsafe {
            if let Some(device) = &self.device {
                device.destroy_device(None);
            }
            if let Some((utils, messenger)) = &self.messenger {
                utils.destroy_debug_utils_messenger(*messenger, None);
            }
            self.instance.destroy_instance(None);
        }
    }
}

unsafe extern "system" fn note_complaint(
    _: vk::DebugUtilsMessageSeverityFlagsEXT,
    _: vk::DebugUtilsMessageTypeFlagsEXT,
    data: *const vk::DebugUtilsMessengerCallbackDataEXT<'_>,
    complaints: *mut c_void,
) -> vk::Bool32 {
    // SAFETY: the layer passes a valid message, and the address that `listen` gave it.
    let (message, complaints) =
        unsafe { ((*data).message_as_c_str(), &*complaints.cast::<Mutex<Vec<String>>>()) };
    let message = message.unwrap_or_default().to_string_lossy().into_owned();
    complaints.lock().unwrap_or_else(PoisonError::into_inner).push(message);
    vk::FALSE
}

/// The loader, which stays loaded: drivers leave threads behind that unloading would crash.
fn loader() -> Result<&'static ash::Entry> {
    static ENTRY: OnceLock<Result<ash::Entry, String>> = OnceLock::new();
    // SAFETY: the library of that name is the Vulkan loader, whose initialisers are harmless.
    let entry = ENTRY.get_or_init(|| unsafe { ash::Entry::load() }.map_err(|why| why.to_string()));
    entry.as_ref().map_err(|why| unavailable(format!("there is no Vulkan loader ({why})")))
}

/// An instance, with its version.
fn create_instance(entry: &ash::Entry, validate: bool) -> Result<(Owned, u32)> {
    // SAFETY: these calls take no handles.
    let (version, listed) = unsafe {
        (
            entry.try_enumerate_instance_version(),
            entry.enumerate_instance_extension_properties(None),
        )
    };
    let version = version.checked("vkEnumerateInstanceVersion")?.unwrap_or(vk::API_VERSION_1_0);
    let version = version.min(vk::API_VERSION_1_3);
    let (mut extensions, mut layers, mut flags) = (Vec::new(), Vec::new(), Default::default());
    let portability = khr::portability_enumeration::NAME;
    if listed.unwrap_or_default().iter().any(|it| it.extension_name_as_c_str() == Ok(portability)) {
        extensions.push(portability.as_ptr());
        flags = vk::InstanceCreateFlags::ENUMERATE_PORTABILITY_KHR;
    }
    if validate {
        extensions.push(ext::debug_utils::NAME.as_ptr());
        layers.push(VALIDATION_LAYER.as_ptr());
    }
    let application = vk::ApplicationInfo::default().engine_name(c"gemmc").api_version(version);
    let info = vk::InstanceCreateInfo::default()
        .flags(flags)
        .application_info(&application)
        .enabled_extension_names(&extensions)
        .enabled_layer_names(&layers);
    // SAFETY: `info` points only at what outlives the call.
    let instance = match unsafe { entry.create_instance(&info, None) } {
        Err(vk::Result::ERROR_INCOMPATIBLE_DRIVER) => {
            Err(unavailable("the loader found no driver"))
        }
        Err(vk::Result::ERROR_LAYER_NOT_PRESENT) => {
            Err(unavailable("the validation layers are not installed"))
        }
        other => other.checked("vkCreateInstance"),
    }?;
    let mut owned = Owned { instance, device: None, messenger: None, complaints: Box::default() };
    if validate {
        owned.listen(entry)?;
    }
    Ok((owned, version))
}

/// The device at `index`, or the first that serves: discrete, then integrated, then any.
fn choose(
    entry: &ash::Entry,
    instance: &ash::Instance,
    version: u32,
    index: Option<usize>,
    passed_over: &mut Vec<String>,
) -> Result<Support> {
    // SAFETY: the instance is live.
    let mut all = unsafe { instance.enumerate_physical_devices() }.unwrap_or_default();
    all.sort_by_key(|&it| {
        // SAFETY: the device is one of the instance's.
        match unsafe { instance.get_physical_device_properties(it) }.device_type {
            vk::PhysicalDeviceType::DISCRETE_GPU => 0,
            vk::PhysicalDeviceType::INTEGRATED_GPU => 1,
            vk::PhysicalDeviceType::CPU => 3,
            _ => 2,
        }
    });
    // SAFETY: as above.
    let query = |&physical| unsafe { Support::query(entry, instance, version, physical) };
    match (index, all.first()) {
        (_, None) => Err(unavailable("no driver has a device")),
        (Some(index), _) => all.get(index).map(query).unwrap_or_else(|| {
            Err(unavailable(format!("there is no device {index}; there are {}", all.len())))
        }),
        (None, Some(first)) => {
            let serving = |it| query(it).map_err(|error| passed_over.push(error.reason())).ok();
            all.iter().find_map(serving).map_or_else(|| query(first), Ok)
        }
    }
}

/// Opens `vulkan`, with the options that follow colons in its name.
pub(crate) fn open(options: &[&str], passed_over: &mut Vec<String>) -> Result<Device> {
    const WORDS: [&str; 5] = ["validate", "baseline", "no-f16", "no-matrix", "no-nv2"];
    let number = |option: &&str| option.parse::<usize>().ok();
    if let Some(odd) = options.iter().find(|it| !WORDS.contains(it) && number(it).is_none()) {
        let known = WORDS.join(", ");
        return Err(unavailable(format!(
            "`{odd}` is neither a device's number nor one of: {known}"
        )));
    }
    let entry = loader()?;
    let (mut owned, version) = create_instance(entry, options.contains(&"validate"))?;
    let instance = owned.instance.clone();
    let mut support =
        choose(entry, &instance, version, options.iter().find_map(number), passed_over)?;
    let (no_matrix, no_nv2) = (options.contains(&"no-matrix"), options.contains(&"no-nv2"));
    support.retain(|feature| match feature {
        Feature::CooperativeMatrix { .. } => !no_matrix,
        Feature::CooperativeMatrix2 => !no_matrix && !no_nv2,
        Feature::HalfArithmetic => !options.contains(&"no-f16"),
        _ => true,
    });
    if options.contains(&"baseline") {
        support.keep_to_baseline();
    }

    // SAFETY: the physical device is one of the instance's.
    let families =
        unsafe { instance.get_physical_device_queue_family_properties(support.physical) };
    // On a queue that also draws, NVIDIA's driver gives a processor half as much shared memory.
    let computing =
        families.iter().zip(0..).filter(|(it, _)| it.queue_flags.contains(vk::QueueFlags::COMPUTE));
    let best = computing.min_by_key(|(it, _)| it.queue_flags.contains(vk::QueueFlags::GRAPHICS));
    let no_queue = || unavailable(format!("{} has no compute queue", support.info.name));
    let queue_family = best.ok_or_else(no_queue)?.1;
    let queue = vk::DeviceQueueCreateInfo::default().queue_family_index(queue_family);
    let (queues, mut enabler) = ([queue.queue_priorities(&[1.0])], support.enabler());
    let info = enabler.create_info().queue_create_infos(&queues);
    // SAFETY: the device is created with one queue of that family and with all of `support`, and
    // `owned` keeps it and the instance alive.
    unsafe {
        let device =
            instance.create_device(support.physical, &info, None).checked("vkCreateDevice")?;
        owned.device = Some(device.clone());
        let queue = device.get_device_queue(queue_family, 0);
        Vulkan::open(Adopted { instance, device, support, queue_family, queue }, Some(owned))
    }
}
