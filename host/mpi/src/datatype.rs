//! What a datatype's handle stands for: its bytes, and what can be reduced.

use crate::abi::{Functions, Handle, Mpi, answer, checked};
use sinew::Datatype::{self, *};
use sinew::Op;
use std::ffi::{c_char, c_int};

const CHAR: Datatype = if c_char::MIN == 0 { Uint8 } else { Int8 };

/// The types that Sinew reduces, the commonest first: Open MPI's object, MPICH's handle, and ours.
const PREDEFINED: [(&str, u32, Datatype); 43] = [
    ("byte", 0x4c00_010d, Uint8),
    ("double", 0x4c00_080b, Float64),
    ("int", 0x4c00_0405, Int32),
    ("float", 0x4c00_040a, Float32),
    ("char", 0x4c00_0101, CHAR),
    ("dblprec", 0x4c00_081f, Float64),
    ("integer", 0x4c00_041b, Int32),
    ("real", 0x4c00_041c, Float32),
    ("long", 0x4c00_0807, Int64),
    ("long_long_int", 0x4c00_0809, Int64),
    ("unsigned", 0x4c00_0406, Uint32),
    ("unsigned_long", 0x4c00_0808, Uint64),
    ("unsigned_long_long", 0x4c00_0819, Uint64),
    ("int64_t", 0x4c00_083a, Int64),
    ("uint64_t", 0x4c00_083e, Uint64),
    ("int32_t", 0x4c00_0439, Int32),
    ("uint32_t", 0x4c00_043d, Uint32),
    ("int16_t", 0x4c00_0238, Int16),
    ("uint16_t", 0x4c00_023c, Uint16),
    ("int8_t", 0x4c00_0137, Int8),
    ("uint8_t", 0x4c00_013b, Uint8),
    ("short", 0x4c00_0203, Int16),
    ("unsigned_short", 0x4c00_0204, Uint16),
    ("signed_char", 0x4c00_0118, Int8),
    ("unsigned_char", 0x4c00_0102, Uint8),
    ("c_bool", 0x4c00_013f, Uint8),
    ("aint", 0x4c00_0843, Int64),
    ("offset", 0x4c00_0844, Int64),
    ("count", 0x4c00_0845, Int64),
    ("c_float_complex", 0x4c00_0840, Complex32),
    ("c_double_complex", 0x4c00_1041, Complex64),
    ("cxx_cplex", 0x4c00_0834, Complex32),
    ("cxx_dblcplex", 0x4c00_1035, Complex64),
    ("cplex", 0x4c00_081e, Complex32),
    ("dblcplex", 0x4c00_1022, Complex64),
    ("complex8", 0x4c00_0828, Complex32),
    ("complex16", 0x4c00_102a, Complex64),
    ("real4", 0x4c00_0427, Float32),
    ("real8", 0x4c00_0829, Float64),
    ("integer1", 0x4c00_012d, Int8),
    ("integer2", 0x4c00_022f, Int16),
    ("integer4", 0x4c00_0430, Int32),
    ("integer8", 0x4c00_0831, Int64),
];

const OPERATIONS: [(&str, u32, Op); 10] = [
    ("op_sum", 0x5800_0003, Op::Sum),
    ("op_max", 0x5800_0001, Op::Max),
    ("op_min", 0x5800_0002, Op::Min),
    ("op_prod", 0x5800_0004, Op::Product),
    ("op_land", 0x5800_0005, Op::LogicalAnd),
    ("op_band", 0x5800_0006, Op::BitAnd),
    ("op_lor", 0x5800_0007, Op::LogicalOr),
    ("op_bor", 0x5800_0008, Op::BitOr),
    ("op_lxor", 0x5800_0009, Op::LogicalXor),
    ("op_bxor", 0x5800_000a, Op::BitXor),
];

/// Those tables, by this MPI's handles.
pub struct Predefined {
    /// With a bit for each operation that Sinew has on it.
    types: Vec<(Handle, Datatype, u16)>,
    operations: Vec<(Handle, Op)>,
}

impl Predefined {
    /// A Fortran type's size depends on how the MPI was built. MPICH's handle says it, and Open MPI is `asked`.
    pub unsafe fn new(
        find: impl Fn(&str, u32) -> Option<Handle>,
        asked: Option<&Functions>,
    ) -> Self {
        let entry = |&(name, code, ours): &(&str, u32, Datatype)| {
            let (handle, size) = (find(name, code)?, Ok(ours.size() as i64));
            let fits = asked.is_none_or(|it| answer(|to| (it.type_size)(handle, to)) == size);
            let has = |it: &(_, _, Op)| u16::from(ours.kernel(it.2).is_some()) << it.2 as u16;
            fits.then(|| (handle, ours, OPERATIONS.iter().map(has).sum()))
        };
        let operation = |&(name, code, op): &(&str, u32, Op)| Some((find(name, code)?, op));
        Predefined {
            types: PREDEFINED.iter().filter_map(entry).collect(),
            operations: OPERATIONS.iter().filter_map(operation).collect(),
        }
    }

    #[inline]
    pub fn reduction(&self, datatype: Handle, op: Handle) -> Option<(Datatype, Op)> {
        let &(_, datatype, has) = self.types.iter().find(|it| it.0 == datatype)?;
        let &(_, op) = self.operations.iter().find(|it| it.0 == op)?;
        (has >> op as u16 & 1 == 1).then_some((datatype, op))
    }
}

/// How a datatype lies in memory.
#[derive(Clone, Copy)]
pub struct Layout {
    pub size: usize,
    pub extent: isize,
    /// Whether its elements are their bytes, in order and with no gap.
    pub is_dense: bool,
}

impl Mpi {
    /// `None` if it is no datatype.
    #[inline]
    pub unsafe fn layout(&self, datatype: Handle) -> Option<Layout> {
        let Some(known) = self.predefined.types.iter().find(|it| it.0 == datatype) else {
            return self.ask_layout(datatype);
        };
        Some(Layout { size: known.1.size(), extent: known.1.size() as isize, is_dense: true })
    }

    #[inline(never)]
    unsafe fn ask_layout(&self, datatype: Handle) -> Option<Layout> {
        if datatype == self.no_datatype || datatype == 0 {
            return None;
        }
        let size = answer(|size| (self.call.type_size)(datatype, size)).ok()?.try_into().ok()?;
        let extent = answer(|it| (self.call.type_get_extent)(datatype, &mut 0, it)).ok()?;
        let is_dense = size as isize == extent && self.is_in_order(datatype, false) == Ok(true);
        Some(Layout { size, extent, is_dense })
    }

    /// Whether it is a predefined type, or a run or a duplicate of such. Its extent cannot show that its parts are in
    /// order. A derived type that `is_ours` is freed.
    unsafe fn is_in_order(&self, mut datatype: Handle, is_ours: bool) -> Result<bool, c_int> {
        let (mut small, mut large) = ([0; 3], [0; 4]);
        let ([a, b, c], [d, e, f, g]) = (&mut small, &mut large);
        let combiner = answer(|combiner| match &self.large_counts {
            Some(call) => (call.type_get_envelope)(datatype, d, e, f, g, combiner),
            None => (self.call.type_get_envelope)(datatype, a, b, c, combiner),
        })?;
        // Fortran's parameterised types are predefined too, and likewise made of no other.
        if *c == 0 && *g == 0 {
            return Ok(true);
        }
        let is_in_order = match combiner - self.named {
            1 | 2 => {
                let inner = answer(|inner| match &self.large_counts {
                    Some(call) => (call.type_get_contents)(
                        datatype, *d, *e, *f, *g, &mut 0, &mut 0, &mut 0, inner,
                    ),
                    None => {
                        (self.call.type_get_contents)(datatype, *a, *b, *c, &mut 0, &mut 0, inner)
                    }
                })?;
                self.is_in_order(inner, true)?
            }
            _ => false,
        };
        if is_ours {
            checked((self.call.type_free)(&mut datatype))?;
        }
        Ok(is_in_order)
    }
}
