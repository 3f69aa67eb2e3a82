//! What safe code must not be able to write.
//!
//! Each rule is two doctests that differ in one piece: the first must compile and the second must
//! not. So the second fails for the rule's sake, and no compiler's wording is relied on.

macro_rules! rules {
    ($($name:ident: { $($before:tt)* } allowed { $($good:tt)* } refused { $($bad:tt)* })*) => {$(
        #[doc = rules!(@test "no_run", $($before)* $($good)*)]
        #[doc = rules!(@test "compile_fail", $($before)* $($bad)*)]
        mod $name {}
    )*};
    (@test $mode:literal, $($code:tt)*) => {
        concat!(
            "```", $mode, "\nuse bellpull::verbs::*;\n",
            "fn rule(mut cq: CompletionQueue, id: QpId, mut buffer: Buffer, region: Region, ",
            "key: Registration, gpu: DmaBuf, there: Remote) -> bellpull::Result<()> {\n",
            stringify!($($code)*),
            "\nOk(()) }\n```",
        )
    };
}

rules! {
    a_posted_buffer_cannot_be_changed: {}
        allowed { buffer[0] = 1; cq.qp(id)?.post(Request::write(buffer, there))?; }
        refused { cq.qp(id)?.post(Request::write(buffer, there))?; buffer[0] = 1; }

    a_slice_of_a_buffer_cannot_outlast_its_post: { let bytes = &buffer[..]; }
        allowed { assert_eq!(bytes[0], 1); cq.qp(id)?.post_receive(0, buffer)?; }
        refused { cq.qp(id)?.post_receive(0, buffer)?; assert_eq!(bytes[0], 1); }

    a_buffer_cannot_be_lent_to_a_queue: {}
        allowed { cq.qp(id)?.post_receive(0, buffer)?; }
        refused { cq.qp(id)?.post_receive(0, &mut buffer)?; }

    a_buffer_cannot_be_copied: {}
        allowed { let _ = Region::clone(&region); }
        refused { let _ = Buffer::clone(&buffer); }

    a_device_cannot_fill_a_borrowed_slice: { let mut bytes = [0u8; 8]; }
        allowed { cq.qp(id)?.post(Request::write(&bytes[..], there))?; }
        refused { cq.qp(id)?.post(Request::read(&mut bytes[..], there))?; }

    a_device_cannot_fill_a_frozen_buffer: { let frozen = buffer.freeze(); }
        allowed { cq.qp(id)?.post(Request::write(frozen.source(..)?, there))?; }
        refused { cq.qp(id)?.post(Request::read(frozen.source(..)?, there))?; }

    a_frozen_buffer_cannot_be_changed: { let mut frozen = buffer.freeze(); }
        allowed { let _ = frozen[0]; }
        refused { frozen[0] = 1; }

    a_region_lends_no_slice: {}
        allowed { let _: &[u8] = &buffer; }
        refused { let _: &[u8] = &region; }

    a_region_cannot_borrow_its_memory: { let mut bytes = vec![0u8; 8]; }
        allowed { let _ = Region::from(bytes); }
        refused { let _ = Region::from(&mut bytes[..]); }

    a_region_from_a_pointer_is_unsafe: { let start = region.as_ptr(); }
        allowed { let _ = unsafe { Region::from_raw_parts(start, 8, ()) }; }
        refused { let _ = Region::from_raw_parts(start, 8); }

    a_word_cannot_outlast_its_region: { let word = region.word(0)?; }
        allowed { word.load(); drop(region); }
        refused { drop(region); word.load(); }

    a_sink_cannot_outlast_its_registration: { let sink = key.sink(..)?; }
        allowed { cq.qp(id)?.post_receive(0, sink)?; drop(key); }
        refused { drop(key); cq.qp(id)?.post_receive(0, sink)?; }

    a_raw_sink_is_unsafe: {}
        allowed { let _ = unsafe { Sink::from_raw(0, 8, 0) }; }
        refused { let _ = Sink::from_raw(0, 8, 0); }

    a_raw_source_is_unsafe: {}
        allowed { let _ = unsafe { Source::from_raw(0, 8, 0) }; }
        refused { let _ = Source::from_raw(0, 8, 0); }

    the_cpu_cannot_copy_from_a_dma_buf: {}
        allowed { region.read(0, &mut [0])?; }
        refused { gpu.read(0, &mut [0])?; }

    a_queue_pair_cannot_outlast_its_completion_queue: { let mut qp = cq.qp(id)?; }
        allowed { qp.post(Request::send(()))?; drop(cq); }
        refused { drop(cq); qp.post(Request::send(()))?; }

    a_batch_excludes_other_posts: { let mut qp = cq.qp(id)?; let batch = qp.batch(); }
        allowed { batch.ring(); qp.post(Request::send(()))?; }
        refused { qp.post(Request::send(()))?; batch.ring(); }

    a_queue_moves_between_threads_and_is_never_shared: { fn to_thread(_: impl Send) {} }
        allowed { to_thread((cq, buffer, &region, &key)); }
        refused { to_thread((&cq, buffer, &region, &key)); }
}
