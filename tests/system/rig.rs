//! Runs every variant of a kernel of `kernels.gemm` on the devices under test.

use gemmc_build::{Compiler, VariantFilter};
use gemmc_dsl::Program;
use gemmc_dsl::model::Kernel;
use gemmc_element::Elem;
use gemmc_harness::data::{Data, Generator, Inputs};
use gemmc_harness::tester::{Fault, Placement, Trial};
use gemmc_harness::{DimList, Error, NamedDevice, Sizes, Subject, is_emulated};
use gemmc_runtime::{Chooser, Device};
use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

/// Every kernel is simulated on the first, and on one of the others.
const SIMULATED: [&str; 9] =
    ["sm_90a", "vulkan1_2", "sm_80", "gfx942", "metal3", "sm_75", "gfx1100", "gfx1201", "sm_120"];

pub static PROGRAM: LazyLock<Program> =
    LazyLock::new(|| Program::from_text(include_str!("kernels.gemm")).unwrap());

static NAMED: LazyLock<Option<Vec<NamedDevice>>> = LazyLock::new(|| {
    let names = std::env::var("GEMMC_TEST_DEVICES").ok()?;
    Some(names.split(',').flat_map(|name| NamedDevice::open_each_arch(name).unwrap()).collect())
});

static GPUS: LazyLock<Vec<NamedDevice>> = LazyLock::new(|| {
    let is_gpu = |device: &Device| !is_emulated(device) && !device.backend().is_stand_in();
    let open = Device::all().filter_map(|(kind, device)| Some((kind, device.ok().filter(is_gpu)?)));
    open.map(|(kind, device)| NamedDevice { name: kind.into(), device }).collect()
});

/// The devices to test on. `topic` picks the second simulated architecture.
pub fn devices(topic: &str) -> Vec<NamedDevice> {
    let turn = topic.bytes().map(usize::from).sum::<usize>() % (SIMULATED.len() - 1);
    let simulator = |at: usize| NamedDevice::open(&format!("sim:{}", SIMULATED[at])).unwrap();
    NAMED.clone().unwrap_or_else(|| [GPUS.clone(), [0, 1 + turn].map(simulator).into()].concat())
}

/// For work that takes an emulator minutes: the GPUs, or whatever devices were named. A test that
/// calls it is ignored by default, and has `on_a_gpu` in its name for CI to leave it out by.
pub fn fast_devices() -> Vec<NamedDevice> {
    let devices = NAMED.clone().unwrap_or_else(|| GPUS.clone());
    assert!(!devices.is_empty(), "this needs a GPU, or devices named in GEMMC_TEST_DEVICES");
    devices
}

/// Loads every variant of an instance. One that names knobs has only the variants that they make,
/// and the general one that stands behind them.
pub fn try_compile(spec: &str, devices: &[NamedDevice]) -> Result<Vec<Subject>, Error> {
    let model = PROGRAM.instance(spec).map_err(gemmc_build::Error::from)?;
    let only =
        model.schedule.rules.iter().flat_map(|rule| [format!("{}*", rule.name), "*general".into()]);
    let compiler = Compiler { variants: VariantFilter(only.collect()), ..Compiler::default() };
    let all = |_: &_, chooser: &Chooser| Ok((0..chooser.build.variants.len()).collect());
    let subjects = Subject::compile(&compiler, &PROGRAM, &[model.into()], devices, &all)?;
    subjects.iter().for_each(|subject| assert_eq!(subject.rejected, [], "{spec}"));
    Ok(subjects)
}

/// Loads only the variant that a launch of these sizes would choose.
pub fn compile_chosen(spec: &str, devices: &[NamedDevice], sizes: &str) -> Vec<Subject> {
    let model = PROGRAM.instance(spec).unwrap();
    let dims = Case::with(spec, Vec::new()).sizes(sizes).remove(0);
    let chosen = |_: &_, chooser: &Chooser| Ok(vec![chooser.choose(&dims[..])?]);
    Subject::compile(&Compiler::default(), &PROGRAM, &[model.into()], devices, &chosen).unwrap()
}

/// [`try_compile`], once for all tests.
pub fn compile(spec: &str, devices: &[NamedDevice]) -> Vec<Subject> {
    type Known = HashMap<(String, String), Arc<OnceLock<Subject>>>;
    static KNOWN: LazyLock<Mutex<Known>> = LazyLock::new(Mutex::default);
    let one = |device: &[NamedDevice]| {
        let key = (spec.into(), device[0].name.clone());
        let slot = KNOWN.lock().unwrap().entry(key).or_default().clone();
        let made = || try_compile(spec, device).unwrap_or_else(|why| panic!("{why}")).remove(0);
        slot.get_or_init(made).clone()
    };
    devices.chunks(1).map(one).collect()
}

/// Leaves out the variants with large tiles where they are simulated by default, to save time.
pub fn affordable(mut subjects: Vec<Subject>) -> Vec<Subject> {
    for Subject { kernel, variants, .. } in &mut subjects {
        let area =
            |at: usize| kernel.build().variants[at].geometry.tile[..2].iter().product::<u32>();
        let least = variants.iter().map(|&at| area(at)).min().unwrap_or(0);
        let is_general = |at: usize| kernel.build().variants[at].needs.is_empty();
        let is_costly = NAMED.is_none() && is_emulated(kernel.device());
        variants
            .retain(|&at| !is_costly || area(at) == least || is_general(at) && area(at) <= 4096);
    }
    subjects
}

pub fn floats(elem: Elem, bytes: &[u8]) -> Vec<f64> {
    let bits = |bytes: &[u8]| bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u32::from(byte));
    bytes.chunks(elem.bytes() as usize).map(|bytes| elem.decode(bits(bytes))).collect()
}

/// An element of the result.
pub struct Element {
    pub indices: Vec<f64>,
    /// The size of the summed dimension.
    pub depth: f64,
}

type Values = Box<dyn Fn(&[u64]) -> f64>;

/// A kernel with inputs made by hand. Every number that is not given is 1.
pub struct Case {
    model: Kernel,
    subjects: Vec<Subject>,
    values: HashMap<&'static str, Values>,
    place: Box<dyn Fn(&mut Placement)>,
    /// On a GPU; an emulator always makes two.
    launches: u32,
}

impl Case {
    pub fn of(spec: &str) -> Case {
        Case::on(spec, &devices(spec))
    }

    pub fn on(spec: &str, devices: &[NamedDevice]) -> Case {
        Case::with(spec, compile(spec, devices))
    }

    pub fn with(spec: &str, subjects: Vec<Subject>) -> Case {
        let (model, place) = (PROGRAM.instance(spec).unwrap(), Box::new(|_: &mut _| ()));
        Case { model, subjects, values: HashMap::new(), place, launches: 2 }
    }

    pub fn set(self, name: &'static str, value: f64) -> Case {
        self.vary(name, move |_| value)
    }

    pub fn vary(mut self, name: &'static str, value: impl Fn(&[u64]) -> f64 + 'static) -> Case {
        self.values.insert(name, Box::new(value));
        self
    }

    pub fn placed(self, place: impl Fn(&mut Placement) + 'static) -> Case {
        Case { place: Box::new(place), ..self }
    }

    pub fn launched(self, launches: u32) -> Case {
        Case { launches, ..self }
    }

    pub fn sizes(&self, sizes: &str) -> Vec<Vec<u64>> {
        let list: DimList = sizes.parse().unwrap();
        list.combinations(&self.model.name, &self.model.dims).unwrap()
    }

    pub fn inputs(&self, dims: &[u64]) -> Inputs {
        let value = |name: &str, at: &[u64]| self.values.get(name).map_or(1.0, |value| value(at));
        Inputs::from_fn(&self.model, dims, value)
    }

    pub fn generated(&self, dims: &[u64], data: Data) -> Inputs {
        Generator::new(&self.model).inputs(dims, data, 0)
    }

    /// Requires the value worked out by hand. Constant inputs hide permutations, so each shape is
    /// then repeated on small random integers.
    #[track_caller]
    pub fn gives(&self, sizes: &str, expected: impl Fn(&Element) -> f64) {
        self.gives_only(sizes, expected);
        self.passes(sizes, Data::Exact);
    }

    #[track_caller]
    pub fn gives_only(&self, sizes: &str, expected: impl Fn(&Element) -> f64) {
        for dims in self.sizes(sizes) {
            let element = |mut position: u64| {
                let mut indices = Vec::new();
                for &dim in self.model.results[0].dims.iter().rev() {
                    indices.insert(0, (position % dims[dim]) as f64);
                    position /= dims[dim];
                }
                Element { indices, depth: dims[self.model.product().unwrap().summed] as f64 }
            };
            for (who, found) in self.results(self.inputs(&dims)) {
                for (element, found) in (0..found.len() as u64).map(element).zip(found) {
                    let (expected, at) = (expected(&element), &element.indices);
                    assert!(same(found, expected), "{who}: out{at:?} is {found}, not {expected}");
                }
            }
        }
    }

    /// Requires the reference's result on generated data.
    #[track_caller]
    pub fn passes(&self, sizes: &str, data: Data) {
        for dims in self.sizes(sizes) {
            self.results(self.generated(&dims, data));
        }
    }

    /// What each variant that can serve gave, with its description. Each has passed the tester's
    /// checks: the reference, the guards, the replay and the workspace.
    #[track_caller]
    pub fn results(&self, inputs: Inputs) -> Vec<(String, Vec<f64>)> {
        assert!(!self.subjects.is_empty(), "there is nothing to run");
        let mut placement = Placement::contiguous(&self.model, &inputs.dims);
        (self.place)(&mut placement);
        let (sizes, mut results) = (Sizes::new(&self.model.dims, &inputs.dims), Vec::new());
        let trial = Trial::new(&self.model, inputs);
        for subject in &self.subjects {
            let (Subject { kernel, device_name, .. }, earlier) = (subject, results.len());
            let launches = if is_emulated(kernel.device()) { 2 } else { self.launches };
            let title = format!("{} at {sizes} on {device_name}", self.model.name);
            for &variant in &subject.variants {
                let who = format!("{title}, variant {}", subject.variant(variant).name);
                match trial.result(kernel, variant, &placement, launches) {
                    Ok(found) => results.push((who, found)),
                    Err(Fault::Stopped(Error::Runtime(gemmc_runtime::Error::Unsuitable {
                        ..
                    }))) => {}
                    Err(fault) => panic!("{who}: {fault}"),
                }
            }
            assert!(results.len() > earlier, "no variant can serve {title}");
        }
        results
    }
}

pub fn same(found: f64, expected: f64) -> bool {
    found == expected || found.is_nan() && expected.is_nan()
}
